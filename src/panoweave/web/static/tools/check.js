// The check tool: lists the verification warnings and the worst seams, and selects the photo that supplies a spot.
import { WARNING_COLOR, drawCircle } from "../drawing.js";
import { createThumbnail, fetchCached } from "../resources.js";
import { emitEvent, formatRouteHash, getPhoto, submitEdit } from "../store.js";
import { createHint, createSection, formatSentence, h } from "../ui/dom.js";
import { createOverlaySection } from "./view.js";

const TITLES = { misaligned: "Misaligned", parallax: "Parallax", unverified: "Unverified", hole: "Hole", seam: "Seam" };
const SPOT_RADIUS_FRACTION = 0.06; // of the photo diagonal
const SPOT_SCREEN_RADIUS = 130; // to which a selected spot is zoomed

let selection = null; // a spot with its `geometryKey`; it outlives the list, which changes with each choice

const getGeometryKey = (item) => JSON.stringify([item.id, item.photos, item.faces.image]);
const getSpotRadius = (item) => SPOT_RADIUS_FRACTION * Math.hypot(...getPhoto(item.photos[0]).size);
const formatPhotoNumbers = (item, photoIds) => photoIds.map((id) => item.photos.indexOf(id) + 1).join(" and ");
const formatSpotTitle = (item, { kind, photos }) =>
  TITLES[kind] + (photos.length ? `: photo${photos.length > 1 ? "s" : ""} ${formatPhotoNumbers(item, photos)}` : "");

export function createCheckTool(item, _, { zoomToPoint }) {
  const spots = fetchCached("spots", `api/items/${item.cacheKey}/spots`);
  if (selection?.geometryKey !== getGeometryKey(item)) selection = null;

  function selectSpot(spot) {
    selection = { ...spot, geometryKey: getGeometryKey(item) };
    zoomToPoint(spot.position, SPOT_SCREEN_RADIUS / getSpotRadius(item));
    emitEvent();
  }

  function createSpotList(isSeam, emptyText) {
    const matches = spots?.filter(({ kind }) => (kind === "seam") === isSeam);
    if (!matches?.length) return createHint(matches ? emptyText : "Checking…");
    const createSpotButton = (spot) =>
      h(
        "button",
        {
          id: `spot-${spots.indexOf(spot)}`,
          disabled: !spot.position,
          ariaPressed: String(spot.position) === String(selection?.position),
          onclick: () => selectSpot(spot),
        },
        h("b", {}, formatSpotTitle(item, spot)),
        h("small", {}, formatSentence(spot.message), !spot.position && " It is outside the crop."),
      );
    return h("div.spots", {}, matches.map(createSpotButton));
  }

  const draw = (context, { camera }) =>
    selection &&
    drawCircle(context, camera.toScreen(selection.position), getSpotRadius(item) * camera.scale, WARNING_COLOR);
  return {
    face: "image",
    panoramaTool: { draw },
    panel: [
      selection && createSourceSection(item, selection),
      createSection("Warnings", createSpotList(false, "There are no warnings.")),
      createSection("Worst seams", createSpotList(true, "There are no seams.")),
      createOverlaySection(item),
    ],
  };
}

function createSourceSection(item, spot) {
  const stroke = { itemId: item.id, mode: "keep", path: [spot.position], radius: getSpotRadius(item) };
  async function selectSource(photoId) {
    if (await submitEdit("PaintPanorama", { ...stroke, photoId })) spot.sourceId = photoId;
    emitEvent();
  }
  const buttons = spot.sources
    .map(getPhoto)
    .map((photo) =>
      h(
        "button",
        {
          id: `source-${photo.id}`,
          title: photo.name,
          ariaLabel: `Use ${photo.name}`,
          ariaPressed: photo.id === spot.sourceId,
          onclick: () => selectSource(photo.id),
        },
        createThumbnail(photo),
        h("span.badge", {}, formatPhotoNumbers(item, [photo.id])),
      ),
    );
  const [photo, other] = spot.photos;
  return createSection(
    "This spot",
    createHint(
      buttons.length ? "Choose the photo that supplies it." : "No photo covers it. “Fill” in the View tool can.",
    ),
    h("div.grid", {}, buttons),
    other && h("a", { href: formatRouteHash({ item: item.id, tool: "points", photo, other }) }, "Add control points…"),
  );
}
