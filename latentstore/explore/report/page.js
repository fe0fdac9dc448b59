"use strict";
// Sorts and filters rows that are already on the page. It never turns text into markup.
const table = document.getElementById("clips");
if (table) {
  const search = document.getElementById("search");
  const rows = [...table.tBodies[0].rows];
  const fold = (text) => text.normalize("NFKC").toLowerCase();
  const texts = rows.map((row) => fold([...row.cells].map((cell) => cell.textContent).join(" ")));
  const collator = new Intl.Collator(undefined, { numeric: true });

  const filter = () => {
    const words = fold(search.value).split(/\s+/).filter(Boolean);
    rows.forEach((row, at) => (row.hidden = !words.every((word) => texts[at].includes(word))));
    document.getElementById("matches").textContent = `${rows.filter((row) => !row.hidden).length} of ${rows.length}`;
  };

  const sort = (header) => {
    const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    table.querySelector("[aria-sort]")?.removeAttribute("aria-sort");
    header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const key = (row) => {
      const cell = row.cells[header.cellIndex];
      return "value" in cell.dataset ? Number(cell.dataset.value) : (cell.querySelector("bdi")?.textContent ?? null);
    };
    const compare = (a, b) => {
      if (a === null || b === null) return (a === null) - (b === null); // Blanks go last either way.
      return sign * (typeof a === "number" ? a - b : collator.compare(a, b));
    };
    table.tBodies[0].append(...[...rows].sort((a, b) => compare(key(a), key(b))));
  };

  const reveal = (row) => {
    search.value = "";
    filter();
    rows.forEach((other) => other.classList.toggle("chosen", other === row));
    row.scrollIntoView({ block: "center" });
  };

  search.addEventListener("input", filter);
  for (const header of table.tHead.querySelectorAll("th")) header.addEventListener("click", () => sort(header));
  for (const button of document.querySelectorAll("[data-clip]")) {
    button.addEventListener("click", () => reveal(document.getElementById(`clip-${button.dataset.clip}`)));
  }
  filter();
}
