// Filters, sorts and pages the items. Only one page of cards is in the document.
const PAGE_SIZE = 30;
const FILTER_FIELDS = ["label", "category", "split", "warning_types"];
const OUTCOMES = ["missed", "false alarm", "caught", "rejected", "error", "passed"];
const collator = new Intl.Collator("en", { numeric: true });
const galleryItems = items.filter(item => item.split !== "train");
const hasTimes = items.some(item => item.time);

// Categories and calibrations have their own thresholds, so scores are compared by their distance from it.
const getMargin = item => (item.score === null ? Number.MAX_VALUE : item.score - item.threshold);
const compareMargins = (a, b) => getMargin(a) - getMargin(b);
const COMPARATORS = {
  [hasTimes ? "rejects first" : "errors first"]: (a, b) =>
    OUTCOMES.indexOf(a.outcome) - OUTCOMES.indexOf(b.outcome) ||
    (["missed", "caught"].includes(a.outcome) ? compareMargins(a, b) : compareMargins(b, a)),
  "highest score": (a, b) => compareMargins(b, a),
  "lowest score": compareMargins,
  "nearest to threshold": (a, b) => Math.abs(getMargin(a)) - Math.abs(getMargin(b)),
  name: (a, b) => collator.compare(a.name, b.name),
  ...(hasTimes && { newest: (a, b) => b.index - a.index, oldest: (a, b) => a.index - b.index }),
};

let selectedOutcome = "all", selectedItems = [], pageStart = 0;
const getValues = (item, field) => [item[field]].flat().filter(Boolean);

function fillFilter(field) {
  const values = [...new Set(galleryItems.flatMap(item => getValues(item, field)))].sort(collator.compare);
  const select = getElement(`filter-${field}`);
  select.append(new Option("all", ""), ...values.map(value => new Option(value, value)));
  select.parentElement.hidden = values.length < (field === "warning_types" ? 1 : 2);
}

function showOutcomeButtons(matchingItems) {
  for (const button of getElement("outcomes").children) {
    const count = matchingItems.filter(item => button.value === "all" || item.outcome === button.value).length;
    button.textContent = `${button.value} ${formatCount(count)}`;
    button.ariaPressed = button.value === selectedOutcome;
  }
}

function applyFilters() {
  const query = getElement("search").value.trim().toLowerCase(), onlyMarked = getElement("only-marked").checked;
  const filters = FILTER_FIELDS.map(field => [field, getElement(`filter-${field}`).value]).filter(([, value]) => value);
  const matchingItems = galleryItems.filter(
    item =>
      filters.every(([field, value]) => getValues(item, field).includes(value)) &&
      item.name.toLowerCase().includes(query) &&
      (!onlyMarked || isMarked(item)),
  );
  showOutcomeButtons(matchingItems);
  selectedItems = matchingItems.filter(item => selectedOutcome === "all" || item.outcome === selectedOutcome);
  selectedItems.sort(COMPARATORS[getElement("sort").value]);
  const markableCount = selectedItems.filter(item => item.file).length;
  // The images of one outcome have one verdict, and so one correction.
  const canMarkAll = markableCount > 0 && selectedOutcome !== "all";
  getElement("mark-all").hidden = !canMarkAll;
  if (canMarkAll) getElement("mark-all").textContent = `Mark all ${formatCount(markableCount)} as ${getCorrectedLabel(selectedItems[0])}`;
  showPage(0);
}

function showPage(start) {
  pageStart = start;
  const pageItems = selectedItems.slice(start, start + PAGE_SIZE), end = start + pageItems.length;
  getElement("cards").replaceChildren(...pageItems.map((item, offset) => createCard(item, start + offset, selectedItems)));
  const range = `${formatCount(start + 1)}–${formatCount(end)} of ${formatCount(selectedItems.length)}`;
  getElement("page-range").textContent = pageItems.length ? range : "no images";
  getElement("previous-page").disabled = start === 0;
  getElement("next-page").disabled = end >= selectedItems.length;
  showMarks();
  if (document.body.dataset.ready && getElement("review").getBoundingClientRect().top < 0) getElement("review").scrollIntoView();
}

for (const outcome of ["all", ...OUTCOMES.filter(outcome => galleryItems.some(item => item.outcome === outcome))]) {
  const onclick = () => {
    selectedOutcome = outcome;
    applyFilters();
  };
  getElement("outcomes").append(createElement("button", { value: outcome, onclick }));
}
FILTER_FIELDS.forEach(fillFilter);
getElement("filter-split").value = initialSplit;
getElement("sort").append(...Object.keys(COMPARATORS).map(name => new Option(name)));
for (const control of document.querySelectorAll(".toolbar select, #search, #only-marked")) control.oninput = applyFilters;
getElement("previous-page").onclick = () => showPage(pageStart - PAGE_SIZE);
getElement("next-page").onclick = () => showPage(pageStart + PAGE_SIZE);
getElement("mark-all").onclick = () => setMarks(selectedItems, true);
getElement("show-outline").parentElement.hidden = !items.some(item => item.outline);
getElement("preview-limit").hidden = hasTimes || items.every(item => item.thumbnail);
getElement("suspected-cards")?.append(...items.filter(item => item.suspicion).map(createCard));
applyFilters();
