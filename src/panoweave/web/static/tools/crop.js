// The crop tool. A box is [left, top, right, bottom], in pixel-edge coordinates of the uncropped canvas.
import { drawPolyline } from "../drawing.js";
import { emitEvent, submitEdit } from "../store.js";
import { capitalizeText, createButton, createField, createHint, createSection, formatSize, h } from "../ui/dom.js";
import { createItemFields, matchNames, setItemOptions } from "../ui/option-fields.js";
import { clamp } from "../viewer/cameras.js";

const SIDES = ["left", "top", "right", "bottom"];
const ASPECT_PRESETS = [
  [1, 1],
  [5, 4],
  [4, 3],
  [3, 2],
  [16, 9],
  [2, 1],
  [3, 1],
  [4, 1],
  [4, 5],
  [2, 3],
  [9, 16],
];
const EDGE_HIT_RADIUS = 14; // screen pixels

let pendingBox = null; // set during a drag and until the server responds

export function createCropTool(item) {
  const isPanorama = !item.corners;
  return {
    face: "uncropped",
    panoramaTool: {
      cursor: "crosshair",
      startDrag: (point, _, { camera }) => startCropDrag(item, point, camera),
      draw: drawCropOverlay,
    },
    panel: [
      createSection(
        "Crop",
        createHint("Drag an edge or a corner, or draw a new box outside it. Esc cancels a drag."),
        createAspectField(item),
        SIDES.map((_, sideIndex) => createSideField(item, sideIndex)),
        createHint(`${formatSize(item.faces.image.size)} pixels`),
        item.hasManualCrop
          ? createButton("Reset", () => setItemOptions(item, { crop: item.options.crop }))
          : isPanorama && createItemFields(item, matchNames("crop", !item.isPlanar && "fov")),
      ),
      isPanorama &&
        createSection(
          "Outline",
          createHint("Bend the outline toward a rectangle, so that the crop loses less."),
          createItemFields(item, matchNames("boundary_warp")),
          item.options.boundary_warp === null
            ? [
                createHint("Automatic: a mild warp, where it helps."),
                createButton("No warp", () => setItemOptions(item, { boundary_warp: 0 })),
              ]
            : createButton("Automatic", () => setItemOptions(item, { boundary_warp: null })),
        ),
    ],
  };
}

function createAspectField(item) {
  const { aspect } = item.options;
  const presets = ASPECT_PRESETS.map(([width, height]) => [`${width}:${height}`, width / height]);
  if (aspect && !presets.some(([, value]) => value === aspect)) presets.push([`${aspect.toFixed(2)}:1`, aspect]);
  const options = [["Free", null], ...presets].map(
    ([text, value]) => new Option(text, value ?? "", false, value === aspect),
  );
  const onchange = ({ target }) => setItemOptions(item, { aspect: Number(target.value) || null });
  return createField("Aspect ratio", h("select", { id: "crop-aspect", onchange }, options));
}

/** Only the typed edge is sent, since the others may have changed by the time that the server applies it. */
function createSideField(item, sideIndex) {
  const onchange = ({ target }) =>
    target.reportValidity() &&
    submitCrop(
      item,
      SIDES.map((_, index) => (index === sideIndex ? target.valueAsNumber : null)),
    );
  const id = `crop-${SIDES[sideIndex]}`;
  const input = h("input", { id, type: "number", required: true, value: item.crop[sideIndex], onchange });
  return createField(capitalizeText(SIDES[sideIndex]), input);
}

async function submitCrop(item, box) {
  await submitEdit("SetCrop", { itemId: item.id, box });
  pendingBox = null;
  emitEvent();
}

/** Return `box` with the ratio `aspect`, within `size`. A dragged edge stays; an axis without one stays centered. */
function constrainAspect(box, aspect, size, isEdgeDragged) {
  const isAxisDragged = [0, 1].map((axis) => isEdgeDragged[axis] || isEdgeDragged[axis + 2]);
  const requestedWidths = [box[2] - box[0], (box[3] - box[1]) * aspect].filter((_, axis) => isAxisDragged[axis]);
  const width = Math.min(...requestedWidths, size[0], size[1] * aspect);
  const sides = [width, width / aspect];
  const corner = sides.map((side, axis) => {
    const anchorFraction = isAxisDragged[axis] ? Number(isEdgeDragged[axis]) : 0.5;
    return clamp(box[axis] + anchorFraction * (box[axis + 2] - box[axis] - side), 0, size[axis] - side);
  });
  return [...corner, ...corner.map((edge, axis) => edge + sides[axis])];
}

function startCropDrag(item, start, camera) {
  const size = item.faces.uncropped.size;
  const isInside = (tolerance) =>
    start.every(
      (coordinate, axis) => coordinate > item.crop[axis] - tolerance && coordinate < item.crop[axis + 2] + tolerance,
    );
  const tolerance = EDGE_HIT_RADIUS / camera.scale;
  const isEdgeDragged = item.crop.map(
    (edge, sideIndex) => isInside(tolerance) && Math.abs(start[sideIndex % 2] - edge) < tolerance,
  );
  const isMovable = String(item.crop) !== String([0, 0, ...size]);

  function computeBox(point) {
    if (isEdgeDragged.includes(true))
      return item.crop.map((edge, sideIndex) => (isEdgeDragged[sideIndex] ? point[sideIndex % 2] : edge));
    if (!isInside(0) || !isMovable) return [...start, ...point];
    const offset = size.map((length, axis) =>
      clamp(point[axis] - start[axis], -item.crop[axis], length - item.crop[axis + 2]),
    );
    return item.crop.map((edge, sideIndex) => edge + offset[sideIndex % 2]);
  }

  const cancel = () => (pendingBox = null);
  return {
    move(point) {
      const box = computeBox(point).map((edge, sideIndex) => clamp(edge, 0, size[sideIndex % 2]));
      pendingBox = box.map((_, sideIndex) =>
        Math[sideIndex < 2 ? "min" : "max"](box[sideIndex % 2], box[(sideIndex % 2) + 2]),
      );
      const isNewBoxEdge = [0, 1, 0, 1].map((axis, sideIndex) => point[axis] < start[axis] === sideIndex < 2);
      const draggedEdges = isEdgeDragged.includes(true) ? isEdgeDragged : isNewBoxEdge;
      if (item.options.aspect) pendingBox = constrainAspect(pendingBox, item.options.aspect, size, draggedEdges);
    },
    end: (isClick) => (isClick ? cancel() : submitCrop(item, pendingBox.map(Math.round))),
    cancel,
  };
}

function drawCropOverlay(context, { scene, camera }) {
  const box = (pendingBox ?? scene.item.crop).map((edge) => edge - 0.5);
  const [left, top, right, bottom] = [box.slice(0, 2), box.slice(2)].flatMap((corner) => camera.toScreen(corner));
  context.beginPath();
  context.rect(0, 0, ...camera.viewportSize);
  context.rect(left, top, right - left, bottom - top);
  Object.assign(context, { fillStyle: "#000a" }).fill("evenodd");
  context.fillStyle = "#ffffff50";
  for (const fraction of [1 / 3, 2 / 3]) {
    context.fillRect(left + fraction * (right - left), top, 1, bottom - top);
    context.fillRect(left, top + fraction * (bottom - top), right - left, 1);
  }
  drawPolyline(
    context,
    [
      [left, top],
      [right, top],
      [right, bottom],
      [left, bottom],
      [left, top],
    ],
    "#fff",
  );
  context.fillStyle = "#fff";
  for (const [column, x] of [left, (left + right) / 2, right].entries()) {
    for (const [row, y] of [top, (top + bottom) / 2, bottom].entries()) {
      if (column !== 1 || row !== 1) context.fillRect(x - 4, y - 4, 8, 8);
    }
  }
}
