// The mask tool: paints regions to exclude from the panorama or to force into it, on a photo or on the panorama.
import { WARNING_COLOR, drawCircle, drawLabel } from "../drawing.js";
import { createPhotoScene, fetchCached } from "../resources.js";
import { getPreference, savePreference, setPreference, submitEdit } from "../store.js";
import {
  createButton,
  createField,
  createHint,
  createRow,
  createSection,
  createSegmentedControl,
  h,
} from "../ui/dom.js";
import { createPhotoGrid, getSelectedPhoto } from "./photo-selectors.js";
import { createOverlaySection } from "./view.js";

const BRUSH_MODES = { drop: "Drop", keep: "Keep", erase: "Erase" };
const BRUSH_HINTS = {
  drop: "Hides a part of the photo, so that another photo shows.",
  keep: "Makes sure that a part of the photo appears.",
  erase: "Removes earlier strokes.",
};
const BRUSH_COLORS = { drop: "#ff3b30", keep: "#2fd36b", erase: "#000" };
const OPACITY = 0.55;
const HATCH_SPACING = 9; // screen pixels

const pendingStrokes = new Set(); // not yet applied to the document

const getBrushMode = () => getPreference("brushMode", "drop");
const getBrushRadius = () => getPreference("brush", 20); // screen pixels

export function createMaskTool(item, route, { redraw }) {
  const photo = getSelectedPhoto(item.photos, route.photo);
  const getSoleCoverage = (kind, path) => fetchCached(kind, `api/items/${item.cacheKey}/${path}`);
  const photoCoverage = getSoleCoverage("photoCoverage", `sole-coverage/${photo.id}`);
  const imageCoverage = getSoleCoverage("imageCoverage", "sole-coverage");
  const photoBrush = createBrush(
    photo.id,
    (stroke) => submitEdit("PaintMask", { photoId: photo.id, ...stroke }),
    redraw,
    photoCoverage,
    photo,
  );
  const imageBrush = createBrush(
    item.id,
    (stroke) => submitEdit("PaintPanorama", { itemId: item.id, ...stroke }),
    redraw,
    imageCoverage,
  );
  const oninput = ({ target }) => savePreference("brush", target.valueAsNumber);
  const isFilled = item.options.fill !== "none";
  const fillHoles = () => submitEdit("SetOptions", { itemId: item.id, options: { fill: "fast" }, keepsFraming: true });
  return {
    face: "image",
    keepsGeometry: true,
    getHighlightedPhotoId: () => photo.id,
    panoramaTool: imageBrush,
    panes: [{ caption: photo.name, scene: createPhotoScene(photo), paneTool: photoBrush }],
    panel: [
      createSection(
        "Mask",
        createSegmentedControl("Brush mode", BRUSH_MODES, getBrushMode(), (mode) => setPreference("brushMode", mode)),
        createField(
          "Brush size",
          h("input", { id: "brush", type: "range", min: 3, max: 80, value: getBrushRadius(), oninput }),
        ),
        createHint(`${BRUSH_HINTS[getBrushMode()]} Paint on either image; move with the right button or two fingers.`),
        getBrushMode() === "drop" &&
          h(
            "div.banner",
            { role: "status" },
            h(
              "span",
              {},
              isFilled
                ? "Drop in a hatched area is filled in."
                : imageCoverage?.hasHole
                  ? "A mask leaves a hole that no photo covers."
                  : "No other photo covers the hatched areas, so Drop leaves a hole there.",
            ),
            !isFilled && createButton("Fill holes", fillHoles, { className: imageCoverage?.hasHole ? "primary" : "" }),
          ),
        createRow(
          createButton("Clear mask", () => submitEdit("ClearMask", { photoId: photo.id }), {
            disabled: !photo.maskPolygons.length,
          }),
          createButton("Exclude photo", () => submitEdit("ExcludePhoto", { photoId: photo.id })),
        ),
      ),
      createSection("Photo", createPhotoGrid(item.photos, photo)),
      createOverlaySection(item),
    ],
  };
}

/** Create a viewer tool. `soleCoverage` has the polygons that only one photo covers; `photo` has a mask to draw. */
function createBrush(subjectId, submitStroke, redraw, soleCoverage, photo) {
  function startDrag(point, _, { camera }) {
    const stroke = { mode: getBrushMode(), path: [point], radius: getBrushRadius() / camera.scale };
    const entry = { subjectId, stroke };
    const cancel = () => {
      pendingStrokes.delete(entry);
      redraw();
    };
    pendingStrokes.add(entry);
    return { move: (nextPoint) => stroke.path.push(nextPoint), end: () => submitStroke(stroke).then(cancel), cancel };
  }

  function draw(context, { camera, hoverPoint }) {
    // Strokes are drawn opaque on a layer of their own; otherwise overlapping strokes would be darker.
    const layer = new OffscreenCanvas(...camera.viewportSize).getContext("2d");
    for (const [mode, vertices] of photo?.maskPolygons ?? []) {
      if (mode === "crop") continue;
      const lineWidth = Math.max(1, camera.scale * Math.max(1, Math.max(...photo.size) / 2048));
      strokePath(layer, camera, [...vertices, vertices[0]], mode, lineWidth);
      layer.fill();
    }
    for (const { stroke, subjectId: strokeSubjectId } of pendingStrokes)
      if (strokeSubjectId === subjectId)
        strokePath(layer, camera, stroke.path, stroke.mode, 2 * stroke.radius * camera.scale);
    Object.assign(context, { globalAlpha: OPACITY }).drawImage(layer.canvas, 0, 0);
    context.globalAlpha = 1;

    const soleRegion = createRegionPath(camera, getBrushMode() === "drop" ? (soleCoverage?.polygons ?? []) : []);
    drawHatching(context, soleRegion, camera.viewportSize);
    if (!hoverPoint) return;
    const [x, y] = camera.toScreen(hoverPoint);
    const leavesHole = layer.isPointInPath(soleRegion, x, y);
    drawCircle(context, [x, y], getBrushRadius(), leavesHole ? WARNING_COLOR : "#fff");
    if (leavesHole) drawLabel(context, [x, y - getBrushRadius() - 16], "No other photo here", WARNING_COLOR);
  }

  return { cursor: "crosshair", startDrag, click: (point, viewer) => startDrag(point, null, viewer).end(), draw };
}

function strokePath(context, camera, points, mode, lineWidth) {
  context.beginPath();
  for (const point of [...points, points.at(-1)]) context.lineTo(...camera.toScreen(point));
  const globalCompositeOperation = mode === "erase" ? "destination-out" : "source-over";
  const colors = { strokeStyle: BRUSH_COLORS[mode], fillStyle: BRUSH_COLORS[mode] };
  Object.assign(context, {
    ...colors,
    lineWidth,
    lineCap: "round",
    lineJoin: "round",
    globalCompositeOperation,
  }).stroke();
}

function createRegionPath(camera, polygons) {
  const path = new Path2D();
  for (const vertices of polygons)
    vertices.forEach((vertex, index) => path[index ? "lineTo" : "moveTo"](...camera.toScreen(vertex)));
  return path;
}

function drawHatching(context, region, [width, height]) {
  context.save();
  context.clip(region);
  for (const [strokeStyle, offset] of [
    ["#0005", 1],
    ["#fff6", 0],
  ]) {
    context.beginPath();
    for (let x = offset; x < width + height; x += HATCH_SPACING) {
      context.moveTo(x, 0);
      context.lineTo(x - height, height);
    }
    Object.assign(context, { strokeStyle, lineWidth: 1 }).stroke();
  }
  context.restore();
}
