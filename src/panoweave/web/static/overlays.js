// Overlays of photo outlines and weak pairs. Seams are rendered into the tiles by the server.
import { WARNING_COLOR, drawLabel, drawPolyline, getIndexColor } from "./drawing.js";
import { fetchCached } from "./resources.js";
import { getPreference } from "./store.js";

export const OVERLAYS = { outlines: "Photo outlines", seams: "Seams", weak: "Weak pairs" };
const MAX_LABEL_COUNT = 150;

export const getOutlines = ({ item, face }) => fetchCached("outlines", `api/items/${item.cacheKey}/${face}/outlines`);
export const getWeakPairs = (item) => fetchCached("weak", `api/items/${item.cacheKey}/weak-pairs`);

/** The photo `highlightedPhotoId` is outlined even if the outline overlay is off. */
export function drawOverlays(context, { scene, camera }, highlightedPhotoId) {
  const [showAll, weakPairs] = [getPreference("outlines"), getPreference("weak") && getWeakPairs(scene.item)];
  const outlines = (showAll || weakPairs?.length || highlightedPhotoId) && getOutlines(scene);
  if (!outlines) return;
  const projectPoint = (point) => (point.includes(null) ? null : camera.toScreen(point));
  const crossesWrapBoundary = (a, b) =>
    !scene.sphere && Math.hypot(a[0] - b[0], a[1] - b[1]) > Math.max(...scene.size) / 2;
  const labeledIds = new Set();

  for (const { photos } of weakPairs || []) {
    const endpoints = photos.map((id) => outlines.find(({ photo }) => photo === id).center);
    const wrapOffset =
      scene.item.wrapsHorizontally && crossesWrapBoundary(...endpoints)
        ? Math.sign(endpoints[1][0] - endpoints[0][0]) * scene.size[0]
        : 0;
    const translateX = ([x, ...rest], offset) => (x === null ? [null] : [x + offset, ...rest]);
    drawPolyline(context, [endpoints[0], translateX(endpoints[1], -wrapOffset)].map(projectPoint), WARNING_COLOR, 3);
    if (wrapOffset)
      drawPolyline(context, [translateX(endpoints[0], wrapOffset), endpoints[1]].map(projectPoint), WARNING_COLOR, 3);
    photos.forEach((id) => labeledIds.add(id));
  }
  outlines.forEach(({ photo, border }, index) => {
    if (!showAll && photo !== highlightedPhotoId) return;
    const screenPoints = border.flatMap((point, index) =>
      index && crossesWrapBoundary(point, border[index - 1]) ? [null, projectPoint(point)] : [projectPoint(point)],
    );
    drawPolyline(context, screenPoints, getIndexColor(index), photo === highlightedPhotoId ? 3 : 1.25);
    if (outlines.length <= MAX_LABEL_COUNT) labeledIds.add(photo);
  });
  outlines.forEach(({ photo, center }, index) => {
    if (labeledIds.has(photo) && projectPoint(center))
      drawLabel(context, projectPoint(center), index + 1, getIndexColor(index));
  });
}
