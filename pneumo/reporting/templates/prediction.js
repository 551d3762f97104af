// Renders, sorts and filters rows of `pneumo predict`. Text reaches the page through text nodes only.
const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const PAGE_SIZE = 48;
const MAX_DIGITS = 6;
const items = []; // each has a row, and optionally images, a rank, a file with its details, and a retry function
let visibleCount = PAGE_SIZE;

function createElement(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

const getClassProbabilities = (row) => data.classes.filter((name) => row[`probability_${name}`] != null).map((name) => [name, row[`probability_${name}`]]);
const formatPercent = (fraction) => `${(100 * fraction).toFixed(1)}%`;
const formatCount = (number) => number.toLocaleString("en");

const thresholds = new Map(data.findings);
const otherFindings = [...thresholds.keys()].filter((name) => name !== data.finding);
// A demonstration shows the score of a synthetic image, on which the model may abstain.
const isAbstention = (row) => Boolean(row.unfamiliar) && !row.isDemonstration;
const isPrediction = (row) => !row.error && !row.unfamiliar && !row.isDemonstration;
const isPositive = (row) => row.probability >= row.threshold;

// Returns `row` with the probability, the prediction and the threshold of a multi-label model's `finding`.
function selectFinding(row, finding = data.finding) {
  if (!finding) return row;
  return { ...row, probability: row[`probability_${finding}`], prediction: row[`prediction_${finding}`], threshold: thresholds.get(finding) };
}

// NaN sorts last, so a row without a prediction is never ranked among the predictions.
function getScore(row) {
  if (row.error || isAbstention(row)) return NaN;
  return row.area ?? selectFinding(row).probability ?? Math.max(...getClassProbabilities(row).map(([, probability]) => probability));
}

// Adds digits where fewer would round to 0 or 1.
function formatProbability(probability, digits = 3) {
  for (; digits <= MAX_DIGITS; digits++) {
    const text = probability.toFixed(digits);
    if (Number(text) > 0 && Number(text) < 1) return text;
  }
  const smallest = 10 ** -MAX_DIGITS;
  return probability < 0.5 ? `under ${smallest.toFixed(MAX_DIGITS)}` : `over ${(1 - smallest).toFixed(MAX_DIGITS)}`;
}

function describeScore(row, subject = data.finding ?? data.diseases) {
  if (data.isSegmenter) return `${formatPercent(row.area)} of the image is in the mask.`;
  if (!data.hasThreshold) return "";
  let digits = 3; // more where rounding would hide which is the larger
  while (digits < MAX_DIGITS && row.probability.toFixed(digits) === row.threshold.toFixed(digits)) digits++;
  const comparison = row.probability < row.threshold ? "below" : "at or above";
  const probability = formatProbability(row.probability, digits);
  return `Probability of ${subject}: ${probability}, ${comparison} the threshold of ${formatProbability(row.threshold, digits)}.`;
}

function createBar(row) {
  const node = createElement("div", { className: "bar" }, row.threshold != null && createElement("b"));
  node.style.setProperty("--score", formatPercent(getScore(row)));
  node.style.setProperty("--threshold", formatPercent(row.threshold ?? 0));
  return node;
}

const createImage = (src, alt, className = "") => createElement("img", { src, alt, className });
const createOverlay = (src, className) => createImage(src, data.isSegmenter ? "Its mask" : "Its heatmap", className);
// The heatmap or the score of an abstention would be read as a prediction.
const getOverlay = (row, images) => (data.isSegmenter || !isAbstention(row) ? images.overlay : null);

function createImages(item) {
  const { film } = item.images;
  const overlay = getOverlay(item.row, item.images);
  const overlayPane = overlay && createElement("span", {}, createImage(film, ""), createOverlay(overlay, "overlay"));
  const properties = { className: "images", title: "Enlarge", ariaHasPopup: "dialog", onclick: () => openViewer(item) };
  return createElement("button", properties, createElement("span", {}, createImage(film, "The radiograph")), overlayPane);
}

// The summary names the findings that are positive, and the table has all.
function createFindingDetails(row) {
  const createRow = (className, tag, title, ...cells) => createElement("tr", { className }, createElement("th", {}, title), ...cells.map((text) => createElement(tag, {}, text)));
  const positives = otherFindings.filter((name) => isPositive(selectFinding(row, name)));
  const rows = otherFindings.map((name) => createRow(positives.includes(name) ? "positive" : "", "td", name, formatProbability(row[`probability_${name}`]), formatProbability(thresholds.get(name))));
  const summary = createElement("summary", {}, "Other findings: ", positives.length ? createElement("strong", {}, positives.join(", ")) : "none predicted");
  return createElement("details", {}, summary, createElement("table", {}, createRow("note", "th", "Finding", "Probability", "Threshold"), ...rows));
}

function getHeading(row) {
  if (row.error) return ["unreadable", "Not scored"];
  if (row.isDemonstration) return ["demonstration", "Demonstration: synthetic image"];
  if (row.unfamiliar) return ["abstained", data.isSegmenter ? "Out of distribution: the mask is unreliable" : "Abstained: out of distribution"];
  if (data.isSegmenter) return ["", row.area ? "Segmented" : "Empty mask"];
  return [data.hasThreshold && row.prediction === data.classes[0] ? "negative" : "positive", row.prediction];
}

const createLine = (className, text) => text && createElement("p", { className }, text);

const describeReason = (row) => data.reasons[row.unfamiliar] ?? row.unfamiliar;

function createBody(item) {
  const row = selectFinding(item.row);
  if (row.error) return [createLine("reason", row.error), item.retry && createElement("button", { onclick: item.retry }, "Try again")];
  const images = item.images && createImages(item);
  if (isAbstention(row)) return [images, createLine("reason", describeReason(row))];
  return [
    images,
    createBar(row),
    createLine("note", describeScore(row)),
    createLine("note", data.finding ? "" : getClassProbabilities(row).map(([name, probability]) => `${name} ${formatProbability(probability)}`).join(" · ")),
    otherFindings.length && createFindingDetails(row),
    createLine("note", row.isDemonstration && data.hasPatchHeatmaps && "This heatmap is at full opacity, so it has a peak whatever the probability."),
    createLine("note", row.unfamiliar && `Outside a demonstration, the model abstains on such an image (${row.unfamiliar}). Its scores here are unreliable, and can be high for a healthy image.`),
  ];
}

// An item keeps its element when it is retried, and so its position and the focus.
function renderItem(item) {
  const node = (item.node ??= createElement("li", { tabIndex: -1 }));
  const [className, heading] = getHeading(selectFinding(item.row));
  const name = createElement("h2", {}, ...item.row.path.split(/(?<=[/\\])/).flatMap((part) => [part, createElement("wbr")]));
  if (node.contains(document.activeElement)) node.focus({ preventScroll: true });
  node.className = className;
  node.replaceChildren(...[name, createLine("note detail", item.detail), createLine("prediction", heading), ...createBody(item)].filter(Boolean));
  return node;
}

// Elements that are already in order are not moved, because that would remove their focus.
function showNodes(nodes) {
  const list = $("results");
  const focused = list.contains(document.activeElement) ? document.activeElement : null;
  const expected = new Set(nodes);
  for (const node of [...list.children]) if (!expected.has(node)) node.remove();
  let next = list.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else list.insertBefore(node, next);
  }
  if (focused) (focused.isConnected ? focused : $("status")).focus({ preventScroll: true });
}

// Each is a title and a predicate.
const filters = [
  ["all", () => true],
  ...(data.isSegmenter ? [] : data.classes.map((name) => [name, (row) => isPrediction(row) && selectFinding(row).prediction === name])),
  [data.isSegmenter ? "out of distribution" : "abstained", isAbstention],
  ...(data.rows || data.isSynthetic ? [] : [["synthetic", (row) => row.isDemonstration]]),
  ["not scored", (row) => row.error],
];
const findingFilters = otherFindings.map((name) => [name, (row) => isPrediction(row) && isPositive(selectFinding(row, name))]);
const compareBy = (key) => (a, b) => (Number.isNaN(key(a)) - Number.isNaN(key(b))) || key(a) - key(b) || 0;
const collator = new Intl.Collator("en", { numeric: true });
const orders = {
  [data.ranked ? "most informative first" : "newest first"]: compareBy((item) => item.rank ?? NaN),
  [data.isSegmenter ? "largest mask" : "highest score"]: compareBy(({ row }) => -getScore(row)),
  [data.isSegmenter ? "smallest mask" : "lowest score"]: compareBy(({ row }) => getScore(row)),
  ...(data.hasThreshold && !data.isSegmenter && { "nearest the threshold": compareBy(({ row }) => Math.abs(getScore(row) - selectFinding(row).threshold)) }),
  "by name": (a, b) => collator.compare(a.row.path, b.row.path),
};

const pendingItems = new Set(); // uploads without a response
let skippedCount = 0; // of a dropped directory's files

function render() {
  const [, predicate] = [...filters, ...findingFilters][$("show").selectedIndex];
  const query = $("search").value.toLowerCase();
  const matches = items.filter(({ row }) => predicate(row) && row.path.toLowerCase().includes(query)).sort(orders[$("order").value]);
  // New results must not push the focused item off the page.
  visibleCount = Math.max(visibleCount, 1 + matches.findIndex(({ node }) => node?.contains(document.activeElement)));
  showNodes(matches.slice(0, visibleCount).map((item) => item.node ?? renderItem(item)));
  $("results").style.setProperty("--opacity", $("opacity")?.value ?? 1);
  $("more").hidden = matches.length <= visibleCount;
  const formatCounts = (list) => list.map(([title, test]) => [items.filter(({ row }) => test(row)).length, title]).filter(([n]) => n).map(([n, title]) => `${formatCount(n)} ${title}`);
  const findingCounts = formatCounts(findingFilters).join(", ");
  $("status").textContent = [
    items.length && [`${formatCount(items.length)} ${items.length === 1 ? "file" : "files"}`, ...formatCounts(filters.slice(1))].join(", ") + ".",
    findingCounts && `Other findings: ${findingCounts}.`,
    matches.length < items.length && `${formatCount(matches.length)} matching.`,
    skippedCount && `Skipped ${formatCount(skippedCount)} ${skippedCount === 1 ? "non-image file" : "non-image files"}.`,
    pendingItems.size && `${formatCount(pendingItems.size)} to go…`,
  ].filter(Boolean).join(" ");
}

function showMessages(messages) {
  $("messages").replaceChildren(...messages.map((message) => createElement("p", {}, message)));
}

$("show").append(...[...filters, ...findingFilters].map(([title]) => new Option(title)));
$("order").append(...Object.keys(orders).map((title) => new Option(title)));
for (const id of ["show", "order", "search"]) $(id).addEventListener("input", () => { visibleCount = PAGE_SIZE; render(); });
$("more").addEventListener("click", () => {
  const firstNew = visibleCount;
  visibleCount += 2 * PAGE_SIZE;
  render();
  $("results").children[firstNew].focus();
});
$("opacity")?.addEventListener("input", render);
// After Back, the browser restores the controls later than this script runs, and sends no input event.
addEventListener("pageshow", () => setTimeout(render));
showMessages(data.messages);

// A saved page embeds its rows. The served page adds them in upload.js.
if (data.rows) {
  for (const values of data.rows) items.push({ row: Object.fromEntries(data.columns.map((name, n) => [name, values[n]])) });
  data.ranked.forEach((index, rank) => { items[index].rank = rank; });
  for (const [index, images] of data.images) items[index].images = images;
  render();
}
