// Editor of numbered points on a scene: a click adds a point, and a drag moves one. A loupe follows the pointer.
import { drawCircle, drawLabel, drawPolyline, getIndexColor } from "../drawing.js";
import { h } from "../ui/dom.js";
import { clamp } from "../viewer/cameras.js";

const POINT_HIT_RADIUS = 12; // screen pixels
const LOUPE_RADIUS = 64; // screen pixels
const LOUPE_MAGNIFICATION = 4; // relative to the viewer
const MAX_CACHED_TILE_COUNT = 16;

const loupeTiles = new Map(); // images by URL, oldest first

/** Create a viewer tool. `onChange` receives the new list of points. */
export function createPointEditor(scene, points, onChange, { maxCount = Infinity, getOutline = () => [] } = {}) {
  const isInsideScene = (point) =>
    point.every((coordinate, axis) => coordinate >= -0.5 && coordinate <= scene.size[axis] - 0.5);
  let displayedPoints = points;
  return {
    cursor: "crosshair",
    click(point) {
      if (points.length < maxCount && isInsideScene(point)) onChange([...points, point]);
    },
    startDrag([x, y], _, { camera }) {
      const index = points.findIndex(
        (point) => Math.hypot(point[0] - x, point[1] - y) * camera.scale < POINT_HIT_RADIUS,
      );
      if (index < 0) return null;
      return {
        move: (point) => isInsideScene(point) && (displayedPoints = points.with(index, point)),
        end: () => displayedPoints !== points && onChange(displayedPoints),
        cancel: () => (displayedPoints = points),
      };
    },
    draw(context, viewer) {
      const { camera } = viewer;
      drawPolyline(
        context,
        getOutline(displayedPoints).map((point) => camera.toScreen(point)),
        "#fff",
      );
      displayedPoints.forEach((point, index) => {
        const [x, y] = camera.toScreen(point);
        drawCircle(context, [x, y], 8, "#fff");
        drawPolyline(context, [[x - 3, y], [x + 3, y], null, [x, y - 3], [x, y + 3]], "#fff", 1);
        drawLabel(context, [x + 17, y - 17], index + 1, getIndexColor(index));
      });
      if (viewer.hoverPoint && isInsideScene(viewer.hoverPoint)) drawLoupe(context, viewer);
    },
  };
}

/** Draw the surroundings of the pointer, magnified, in the top corner that is farther from it. */
function drawLoupe(context, viewer) {
  const { scene, camera, hoverPoint } = viewer;
  const [width] = camera.viewportSize;
  const x = camera.toScreen(hoverPoint)[0] > width / 2 ? LOUPE_RADIUS + 12 : width - LOUPE_RADIUS - 12;
  const y = LOUPE_RADIUS + 44;
  const scale = Math.max(1, LOUPE_MAGNIFICATION * camera.scale);
  const [columns, rows] = hoverPoint.map((coordinate, axis) => {
    const edges = [-1, 1].map((sign) => clamp(coordinate + (sign * LOUPE_RADIUS) / scale, 0, scene.size[axis] - 1));
    return new Set(edges.map((edge) => Math.floor(edge / scene.tile)));
  });
  context.save();
  context.beginPath();
  context.arc(x, y, LOUPE_RADIUS, 0, 2 * Math.PI);
  Object.assign(context, { fillStyle: "#000" }).fill();
  context.clip();
  context.transform(scale, 0, 0, scale, x - (hoverPoint[0] + 0.5) * scale, y - (hoverPoint[1] + 0.5) * scale);
  for (const column of columns) {
    for (const row of rows) {
      const image = getLoupeTile(scene.url("flat", 0, column, row), viewer);
      if (image.naturalWidth) context.drawImage(image, column * scene.tile, row * scene.tile);
    }
  }
  context.restore();
  drawCircle(context, [x, y], LOUPE_RADIUS, "#fff");
  drawPolyline(context, [[x - 8, y], [x + 8, y], null, [x, y - 8], [x, y + 8]], "#fff", 1);
}

function getLoupeTile(url, viewer) {
  if (!loupeTiles.has(url)) {
    loupeTiles.set(url, h("img", { src: url, onload: () => viewer.redraw(), onerror: () => loupeTiles.delete(url) }));
    if (loupeTiles.size > MAX_CACHED_TILE_COUNT) loupeTiles.delete(loupeTiles.keys().next().value);
  }
  return loupeTiles.get(url);
}
