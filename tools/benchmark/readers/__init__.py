"""The readers. Each module imports its library only when it is used, so that any of them may be absent."""

from tools.benchmark.readers.base import Place, Reader, Setting
from tools.benchmark.readers.lance_blobs import Lance
from tools.benchmark.readers.litdata_windows import Litdata
from tools.benchmark.readers.memory_map import MemoryMap
from tools.benchmark.readers.ours import Latentstore, LatentstoreJpeg
from tools.benchmark.readers.stock_zarr import StockZarr
from tools.benchmark.readers.tensorstore_arrays import TensorStore
from tools.benchmark.readers.whole_files import WholeFiles

__all__ = ["ALL_OURS", "OURS", "OURS_JPEG", "PEERS", "READERS", "Place", "Reader", "Setting"]

OURS, OURS_JPEG = ALL_OURS = ("latentstore", "latentstore-jpeg")
READERS: dict[str, type[Reader]] = {
    OURS: Latentstore,
    OURS_JPEG: LatentstoreJpeg,
    "lance": Lance,
    "litdata": Litdata,
    "tensorstore": TensorStore,
    "zarr": StockZarr,
    "files": WholeFiles,
    "mmap": MemoryMap,
}
PEERS = ("lance", "litdata", "tensorstore", "zarr", "files")  # The memory map is a floor, not a rival.
