// Filtering, sorting and marking the rows. A sample's text is only ever read from the page, never written into it.
const review = document.querySelector("#review");
const find = (selector) => review.querySelector(selector);
const body = find("tbody");
const rows = [...body.rows];
const searched = [...rows, ...document.querySelectorAll("#rewrites tbody tr")];
const texts = new Map(searched.map((row) => [row, row.textContent.toLowerCase()]));
const count = (number) => number.toLocaleString("en");

// Marks are [index, decision, fingerprint]. They start from the run's own, so that each download holds them all.
const storageKey = `srt marks ${review.dataset.key} ${review.dataset.marks.length}`;
const marks = new Map(JSON.parse(recall() ?? review.dataset.marks).map((mark) => [Number(mark[0]), mark]));
const decisionOn = (row) => marks.get(Number(row.dataset.index))?.[1];

function recall() {
  try {
    return localStorage.getItem(storageKey);
  } catch {
    return null; // some browsers deny storage to a local file
  }
}

function mark(targets, decision) {
  for (const { dataset } of targets) {
    const index = Number(dataset.index);
    if (decision) marks.set(index, [index, decision, dataset.fingerprint]);
    else marks.delete(index);
  }
  showMarks(targets);
  try {
    localStorage.setItem(storageKey, JSON.stringify([...marks.values()]));
  } catch {
    window.onbeforeunload = (event) => event.preventDefault(); // leaving would lose them
  }
}

function showMarks(targets) {
  for (const row of targets) {
    for (const button of row.lastElementChild.children) button.ariaPressed = button.value === decisionOn(row);
  }
  const kept = [...marks.values()].filter(([, decision]) => decision === "keep").length;
  find("#tally").value = `${count(kept)} to keep, ${count(marks.size - kept)} to drop`;
  find("#download").disabled = !marks.size;
}

function download() {
  const lines = [["index", "decision", "fingerprint"], ...[...marks.values()].sort(([a], [b]) => a - b)];
  const file = new Blob([lines.join("\n") + "\n"], { type: "text/csv" });
  Object.assign(document.createElement("a"), { href: URL.createObjectURL(file), download: "overrides.csv" }).click();
}

function filter() {
  const wanted = find("input").value.trim().toLowerCase();
  const show = find("#show").value;
  const causes = [...review.querySelectorAll("#causes [aria-pressed=true]")].map((button) => button.value);
  for (const row of searched) row.hidden = !texts.get(row).includes(wanted);
  for (const row of rows) {
    const isShown = ["all", row.dataset.group, decisionOn(row) ? "marked" : "unmarked"].includes(show);
    row.hidden ||= !isShown || (causes.length > 0 && !causes.includes(row.dataset.cause));
  }
  find("#shown").value = `${count(rows.filter((row) => !row.hidden).length)} shown`;
}

function sortBy(heading) {
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  for (const other of heading.parentElement.children) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  const isNumber = heading.classList.contains("number");
  const keyed = rows.map((row) => [isNumber ? row.cells[heading.cellIndex].textContent : row.dataset.cause, row]);
  keyed.sort(([a], [b]) => !a - !b || sign * (isNumber ? a - b : a.localeCompare(b))); // blanks go last
  body.replaceChildren(...keyed.map(([, row]) => row));
}

function onButton(area, act) {
  find(area).addEventListener("click", ({ target }) => {
    const button = target.closest("button");
    if (button) act(button);
  });
}

onButton("tbody", (button) => {
  const row = button.closest("tr");
  if (button.classList.contains("fold")) {
    button.nextElementSibling.hidden = false;
    button.remove();
  } else {
    mark([row], button.value === decisionOn(row) ? "" : button.value);
  }
});
onButton("thead", (button) => sortBy(button.parentElement));
onButton("#all", (button) => mark(rows.filter((row) => !row.hidden), button.value));
onButton("#causes", (button) => {
  button.ariaPressed = button.ariaPressed !== "true";
  filter();
});
onButton("#download", download);
find("input").addEventListener("input", filter);
find("#show").addEventListener("change", filter);
showMarks(rows);
filter();
