const FEWEST_TO_SORT = 4;
const MOST_AT_FIRST = 15;

function compareCells(a, b, sign) {
  if (!("value" in a.dataset)) return sign * a.textContent.localeCompare(b.textContent, "en", { numeric: true });
  const [x, y] = [a.dataset.value, b.dataset.value];
  // What is unknown goes last, in either direction.
  return x === "" || y === "" ? (x === "") - (y === "") : sign * (x - y);
}

function enliven(box) {
  const body = box.querySelector("tbody");
  const headers = [...box.querySelectorAll("th")];
  const rows = [...body.rows];
  if (rows.length < FEWEST_TO_SORT) return;
  const words = new Map(rows.map((row) => [row, [...row.cells].map((cell) => `${cell.textContent} ${cell.title}`).join(" ").toLowerCase()]));
  const filter = element("input", { type: "search", placeholder: "Filter rows", ariaLabel: "Filter rows" });
  const more = element("button");
  let limit = Math.min(Number(box.dataset.limit), MOST_AT_FIRST);

  function refresh() {
    const wanted = filter.value.toLowerCase().split(/\s+/);
    let matches = 0;
    for (const row of rows) row.hidden = !wanted.every((word) => words.get(row).includes(word)) || ++matches > limit;
    more.hidden = matches > 0 && matches <= limit;
    more.disabled = !matches;
    more.textContent = matches ? `Show all ${matches} rows` : "No row matches";
  }

  function sortBy(header, column) {
    const sign = nextSortSign(header, header.classList.contains("number"));
    rows.sort((a, b) => compareCells(a.cells[column], b.cells[column], sign));
    body.append(...rows);
    refresh();
  }

  headers.forEach((header, column) => {
    header.append(element("button", {}, ...header.childNodes));
    header.addEventListener("click", () => sortBy(header, column));
  });
  filter.addEventListener("input", refresh);
  more.addEventListener("click", () => {
    limit = Infinity;
    refresh();
  });
  const hasText = headers.some((header) => !header.classList.contains("number"));
  if (hasText && (rows.length > MOST_AT_FIRST || box.closest("#kernels"))) box.prepend(filter);
  box.querySelector(".scroll").after(more);
  refresh();
}

// On a phone the lesser columns wait behind a button, so that the main figures fit.
function foldColumns(box) {
  const minor = [...box.querySelectorAll("th.minor")].map((header) => header.cellIndex);
  if (!minor.length) return;
  for (const row of box.querySelectorAll("tr")) minor.forEach((column) => row.cells[column].classList.add("minor-cell"));
  const button = element("button", { className: "more-columns" }, "More columns");
  button.addEventListener("click", () => {
    button.textContent = box.classList.toggle("all-columns") ? "Fewer columns" : "More columns";
  });
  box.append(button);
}

document.querySelectorAll(".table").forEach(enliven);
document.querySelectorAll(".table").forEach(foldColumns);
