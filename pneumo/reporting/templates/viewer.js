// Follows prediction.js: shows one image in a modal dialog, which the browser closes on Escape.
const stage = $("viewer-stage");
let viewedItem = null;
let zoom = 1;
// The served page sets this. It takes an item and a finding, and resolves to larger images or to an error.
let requestImages = null;

function showViewerImages(images) {
  const overlay = getOverlay(viewedItem.row, images);
  const original = createImage(images.film, "The radiograph");
  original.onload = () => stage.style.setProperty("--aspect", original.naturalWidth / original.naturalHeight);
  $("viewer-images").replaceChildren(...[original, overlay && createOverlay(overlay)].filter(Boolean));
  updateOverlayVisibility();
}

function updateOverlayVisibility() {
  const overlay = $("viewer-images").children[1];
  if (overlay) overlay.hidden = !$("viewer-show-overlay").checked;
}

async function showViewerFinding() {
  const item = viewedItem;
  const getFinding = () => $("viewer-finding").value || null;
  const finding = getFinding();
  const row = selectFinding(item.row, finding);
  const result = isAbstention(row) ? describeReason(row) : describeScore(row, finding ?? data.diseases);
  $("viewer-result").textContent = `${getHeading(row)[1]}. ${result}`;
  // Another finding's heatmap is never shown in the meantime.
  const hasImages = finding === data.finding;
  showViewerImages(hasImages ? item.images : { film: $("viewer-images").firstChild.src });
  const images = await requestImages?.(item, finding);
  if (!images || item !== viewedItem || finding !== getFinding()) return;
  if (images.film) showViewerImages(images);
  else if (!hasImages) $("viewer-result").append(` No heatmap: ${images.error}`);
}

// Keeps the point at `x`, `y` of the stage in its position.
function setZoom(value, x = stage.clientWidth / 2, y = stage.clientHeight / 2) {
  const before = $("viewer-images").getBoundingClientRect();
  const { left, top } = stage.getBoundingClientRect();
  zoom = Math.min(Math.max(value, 1), Number($("viewer-zoom").max));
  $("viewer-zoom").value = zoom;
  stage.style.setProperty("--zoom", zoom);
  const after = $("viewer-images").getBoundingClientRect();
  const scale = after.width / before.width;
  const [centerX, centerY] = [before.left + before.width / 2, before.top + before.height / 2];
  stage.scrollBy(after.left + after.width / 2 + (left + x - centerX) * scale - left - x, after.top + after.height / 2 + (top + y - centerY) * scale - top - y);
}

function openViewer(item) {
  viewedItem = item;
  const findings = isAbstention(item.row) || !requestImages ? [data.finding].filter(Boolean) : [...thresholds.keys()];
  const getTitle = (name) => (isPositive(selectFinding(item.row, name)) ? `${name} (positive)` : name);
  $("viewer-finding").replaceChildren(...findings.map((name) => new Option(getTitle(name), name, false, name === data.finding)));
  $("viewer-choice").hidden = findings.length < 2;
  $("viewer-switch").hidden = !getOverlay(item.row, item.images);
  $("viewer-name").textContent = item.row.path;
  showViewerFinding();
  $("viewer").showModal();
  setZoom(1);
}

$("viewer-close").addEventListener("click", () => $("viewer").close());
$("viewer-show-overlay").addEventListener("input", updateOverlayVisibility);
$("viewer-finding").addEventListener("input", showViewerFinding);
$("viewer-zoom").addEventListener("input", ({ target }) => setZoom(target.valueAsNumber));
stage.addEventListener("keydown", ({ key, ctrlKey, metaKey }) => {
  const factor = { "+": 1.5, "=": 1.5, "-": 1 / 1.5 }[key];
  if (factor && !ctrlKey && !metaKey) setZoom(zoom * factor);
});
stage.addEventListener("wheel", (event) => {
  event.preventDefault();
  const { left, top } = stage.getBoundingClientRect();
  setZoom(zoom * 1.002 ** -event.deltaY, event.clientX - left, event.clientY - top);
}, { passive: false });
// A touch pans by the browser's own scrolling.
stage.addEventListener("mousemove", (event) => {
  if (event.buttons === 1) stage.scrollBy(-event.movementX, -event.movementY);
});
