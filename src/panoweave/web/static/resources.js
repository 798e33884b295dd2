// What the server renders and computes: viewer scenes, images and JSON values. A failed request is sent again.
import { emitEvent, store } from "./store.js";
import { h } from "./ui/dom.js";
import { getCoarsestLevel, getRetryDelay } from "./viewer/tiles.js";

const CARD_SIZE_STEP = 200; // pixels; limits the number of sizes that are rendered

const latestRequests = {};
const draftImageUrls = new Map(); // by item ID

/** `face` is "image", "uncropped", or "f" for the cubemap. */
export function createItemScene(item, face = "image", showSeams = false) {
  const isSphere = face === "f";
  return {
    id: `${item.cacheKey} ${face}${showSeams ? " seams" : ""}`,
    subjectId: item.id,
    item,
    face,
    sphere: isSphere,
    ...item.faces[face],
    hasAllTiles: true,
    convertPoint: (source, point) => convertPoint(source, { item, face }, point),
    tile: store.setup.tileSize,
    pitches: item.pitchRange,
    url: (cubeFace, ...tileAddress) =>
      `api/items/${item.cacheKey}/${isSphere ? cubeFace : face}/${tileAddress.join("/")}${showSeams ? "?seams" : ""}`,
  };
}

export const createPhotoScene = (photo) => ({
  id: photo.id + photo.fingerprint,
  subjectId: photo.id,
  size: photo.size,
  hasAllTiles: true,
  tile: store.setup.tileSize,
  url: (_, ...tileAddress) => `api/photos/${photo.id}/${tileAddress.join("/")}?${photo.fingerprint}`,
});

/** Return the point of the `target` scene that shows `point` of the `source` scene, or null. */
async function convertPoint(source, target, point) {
  if (source.item.corners) return null;
  const [targetPath, sourcePath] = [target, source].map(({ item, face }) => `${item.cacheKey}/${face}`);
  const query = JSON.stringify(point.map((coordinate) => coordinate - 0.5));
  const result = await fetchJson(`api/items/${targetPath}/from/${sourcePath}?point=${query}`);
  return result && !result.includes(null) ? result.map((coordinate) => coordinate + 0.5) : null;
}

const fetchJson = (url) =>
  fetch(url)
    .then((response) => (response.ok ? response.json() : null))
    .catch(() => null);

/** Return the JSON value at `url`, or undefined while it loads. Its arrival triggers a render. */
export function fetchCached(kind, url) {
  if (latestRequests[kind]?.url !== url) {
    const entry = (latestRequests[kind] = { url });
    const load = async (failureCount) => {
      entry.value = (await fetchJson(url)) ?? undefined;
      if (latestRequests[kind] !== entry) return;
      if (entry.value) emitEvent();
      else setTimeout(() => load(failureCount + 1), getRetryDelay(failureCount));
    };
    load(0);
  }
  return latestRequests[kind].value;
}

export const invalidateCached = (kind) => delete latestRequests[kind];

export function createImage(src, properties = {}) {
  let failureCount = 0;
  const image = h("img", { alt: "", draggable: false, ...properties, src });
  image.onerror = () => setTimeout(() => image.isConnected && (image.src = src), getRetryDelay(failureCount++));
  return image;
}

export const createThumbnail = (photo) =>
  createImage(`api/photos/${photo.id}/thumbnail?${photo.fingerprint}`, { loading: "lazy" });

/** Create the images of a card, each replacing the last: its draft, the coarsest tile, and a render at screen size. */
export function createItemImages(item) {
  const scene = createItemScene(item);
  const level = getCoarsestLevel(scene);
  const getCardUrl = (size) => `api/items/${item.cacheKey}/card/${size.join("/")}`;
  const url = item.isDraft ? getCardUrl([scene.tile, scene.tile]) : scene.url("flat", level, 0, 0);
  const draftUrl = draftImageUrls.get(item.id);
  const placeholder = draftUrl && !item.isDraft && h("img", { alt: "", src: draftUrl });
  const image = createImage(url);
  const onLoad = () => {
    if (item.isDraft) return draftImageUrls.set(item.id, url);
    draftImageUrls.delete(item.id);
    if (placeholder) placeholder.remove();
    const size = [image.clientWidth, image.clientHeight].map((side) => side * devicePixelRatio);
    if (!level || size[0] <= image.naturalWidth || size[1] <= image.naturalHeight) return;
    image.after(createImage(getCardUrl(size.map((side) => CARD_SIZE_STEP * Math.ceil(side / CARD_SIZE_STEP)))));
  };
  image.addEventListener("load", onLoad, { once: true });
  return [placeholder, image];
}
