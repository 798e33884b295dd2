// The centering and leveling tool. During a drag, the server renders low-resolution previews.
import { drawPolyline } from "../drawing.js";
import { getPreference, setPreference, submitEdit } from "../store.js";
import { createButton, createHint, createSection, createSegmentedControl } from "../ui/dom.js";
import { createItemFields, matchNames, setItemOptions } from "../ui/option-fields.js";

const GUIDE_SPACING = 60; // screen pixels

const MODES = { drag: "Drag", line: "Draw a line" };
const HINTS = {
  drag: "Drag sideways to bring your subject to the cross. Drag an end of the horizon up or down to level it, or its middle to tilt the view. Hold Shift to spin the image.",
  line: "Draw along something that should be horizontal or vertical.",
};

let line = null; // the two points of the line that is being drawn
let preview = null; // the preview image and the cache key of its item

export function createLevelTool(item, _, { redraw }) {
  const mode = getPreference("levelMode", "drag");
  const resetView = () => setItemOptions(item, { yaw: 0, pitch: null, roll: 0 });
  return {
    face: "uncropped",
    panoramaTool: {
      cursor: mode === "line" ? "crosshair" : "move",
      keepsOrigin: true,
      startDrag: (start, event) =>
        mode === "line" ? startLineDrag(item, start) : startRotationDrag(item, start, event.shiftKey, redraw),
      draw: drawLevelOverlay,
    },
    panel: createSection(
      "Center and level",
      createSegmentedControl("Method", MODES, mode, (value) => setPreference("levelMode", value)),
      createHint(HINTS[mode]),
      createItemFields(item, matchNames("yaw", "pitch", "roll")),
      createItemFields(item, matchNames("projection")),
      createButton("Reset", resetView),
    ),
  };
}

function startLineDrag(item, start) {
  const cancel = () => (line = null);
  return {
    move: (point) => (line = [start, point]),
    end(isClick) {
      if (!isClick) submitEdit("StraightenView", { itemId: item.id, start, end: line[1] });
      cancel();
    },
    cancel,
  };
}

function startRotationDrag(item, start, isRoll, redraw) {
  const drag = { itemId: item.id, start, end: start, isRoll };
  let [isLoading, isFinished] = [false, false];

  async function loadPreviews() {
    isLoading = true;
    for (let requestedEnd; !isFinished && requestedEnd !== drag.end;) {
      requestedEnd = drag.end;
      const image = new Image();
      image.src = `api/drag-preview?drag=${encodeURIComponent(JSON.stringify({ kind: "RotateView", ...drag }))}`;
      const isDecoded = await image.decode().then(
        () => true,
        () => false,
      );
      if (isDecoded && !isFinished) preview = { image, key: item.cacheKey };
      redraw();
    }
    isLoading = false;
  }

  function cancel() {
    [isFinished, preview] = [true, null];
    redraw();
  }

  return {
    move(point) {
      drag.end = point;
      if (!isLoading) loadPreviews();
    },
    async end(isClick) {
      isFinished = true;
      if (isClick || !(await submitEdit("RotateView", drag))) cancel();
    },
    cancel,
  };
}

function drawLevelOverlay(context, { scene, camera }) {
  if (preview?.key !== scene.item.cacheKey) preview = null;
  if (preview) {
    const [left, top, right, bottom] = scene.item.dragPreviewBox.map((edge) => edge - 0.5);
    Object.assign(context, { fillStyle: "#000" }).fillRect(0, 0, ...camera.viewportSize);
    context.drawImage(
      preview.image,
      ...camera.toScreen([left, top]),
      (right - left) * camera.scale,
      (bottom - top) * camera.scale,
    );
  }
  const [[x, y], [width, height]] = [camera.toScreen(scene.origin), camera.viewportSize];
  context.fillStyle = "#ffffff30";
  for (let position = y % GUIDE_SPACING; position < height; position += GUIDE_SPACING)
    context.fillRect(0, position, width, 1);
  for (let position = x % GUIDE_SPACING; position < width; position += GUIDE_SPACING)
    context.fillRect(position, 0, 1, height);
  drawPolyline(context, [[0, y], [width, y], null, [x, y - 24], [x, y + 24]], "#fff");
  if (line)
    drawPolyline(
      context,
      line.map((point) => camera.toScreen(point)),
      "#ffdc3c",
      2.5,
    );
}
