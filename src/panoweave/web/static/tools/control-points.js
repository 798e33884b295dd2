// The control point tool: joins two photos through corresponding points that the user clicks.
import { createPhotoScene, fetchCached } from "../resources.js";
import {
  clearDraft,
  findPanoramaByPhoto,
  getDraftUndo,
  getPhoto,
  getPreference,
  setDraft,
  showError,
  store,
  submitEdit,
  updateRoute,
} from "../store.js";
import { createButton, createHint, createRow, createSection, formatCount, formatSentence } from "../ui/dom.js";
import { createPhotoSelect } from "./photo-selectors.js";
import { createPointEditor } from "./point-editor.js";

const MIN_RESIDUAL_PAIR_COUNT = 3;

export function createControlPointTool(item, route) {
  const photos = store.document.photos.filter(({ isLens }) => !isLens);
  if (photos.length < 2)
    return { panel: createSection("Control points", createHint("Control points require two photos. Add another.")) };
  const photoA =
    getPhoto(route.photo) ?? photos.find((photo) => photo.reason) ?? getPhoto(item?.photos[0]) ?? photos[0];
  const photoB = [getPhoto(route.other), ...sortCandidatePhotos(photoA, item)].find(
    (photo) => photo && photo !== photoA,
  );
  const storageKey = `points ${photoA.id} ${photoB.id}`;
  const savedPoints = getSavedPoints(photoA, photoB);
  const pointLists = getPreference(storageKey, savedPoints);
  const [pairCount, maxPointCount] = [Math.min, Math.max].map((aggregate) =>
    aggregate(...pointLists.map((points) => points.length)),
  );
  const missingCount = store.setup.minControlPointCount - pairCount;

  async function submitPoints(points) {
    if (!(await submitEdit("SetControlPoints", { photoIds: [photoA.id, photoB.id], points }))) return;
    clearDraft(storageKey);
    const panorama = findPanoramaByPhoto(photoA.id);
    updateRoute({ item: (panorama ?? item)?.id, photo: photoA.id, other: photoB.id });
    if (points.length && !panorama?.photos.includes(photoB.id)) {
      showError(
        `They still do not join. ${formatSentence(getPhoto(photoA.id).reason || getPhoto(photoB.id).reason || "check the points")}`,
      );
    }
  }

  const prompt =
    pairCount < maxPointCount
      ? `Now click point ${pairCount + 1} in the ${pointLists[0].length < maxPointCount ? "first" : "second"} photo.`
      : "";
  const controlPoints = pointLists[0].slice(0, pairCount).map((point, index) => [...point, ...pointLists[1][index]]);
  return {
    face: "image",
    undo: getDraftUndo(storageKey),
    getHighlightedPhotoId: () => photoA.id,
    panes: [photoA, photoB].map((photo, photoIndex) => ({
      caption: photo.name,
      scene: createPhotoScene(photo),
      paneTool: createPointEditor(createPhotoScene(photo), pointLists[photoIndex], (points) =>
        setDraft(storageKey, pointLists.with(photoIndex, points)),
      ),
    })),
    panel: createSection(
      "Control points",
      createHint(
        `Click the same point in both photos, at least ${store.setup.minControlPointCount} times and well apart. Zoom in to be exact; drag a point to move it.`,
      ),
      createPhotoSelect("First photo", "photo", photoA),
      createPhotoSelect("Second photo", "other", photoB, photoA),
      createHint(`${formatCount(pairCount, "pair")}${missingCount > 0 ? `, ${missingCount} to go` : ""}. ${prompt}`),
      pairCount >= MIN_RESIDUAL_PAIR_COUNT && createResidualHint([photoA.id, photoB.id], controlPoints),
      createRow(
        createButton("Join photos", () => submitPoints(controlPoints), {
          className: "primary",
          disabled: missingCount > 0 || pairCount < maxPointCount,
        }),
        createButton(
          "Remove last",
          () =>
            setDraft(
              storageKey,
              pointLists.map((points) => points.slice(0, maxPointCount - 1)),
            ),
          { disabled: !maxPointCount },
        ),
        savedPoints[0].length > 0 && createButton("Forget these points", () => submitPoints([])),
      ),
    ),
  };
}

function createResidualHint(photoIds, points) {
  const residuals = fetchCached("residuals", `api/residuals?query=${JSON.stringify({ photoIds, points })}`);
  if (!residuals) return createHint("Fitting…");
  const rms = Math.hypot(...residuals) / Math.sqrt(residuals.length);
  const worst = Math.max(...residuals);
  return createHint(
    `Residual: ${rms.toFixed(1)} px. Point ${residuals.indexOf(worst) + 1} fits worst, at ${worst} px.`,
  );
}

/** Return all photos, those of `item` first, each group sorted by distance from `photo` in capture order. */
function sortCandidatePhotos(photo, item) {
  const { photos } = store.document;
  const [photoIndex, memberIds] = [photos.indexOf(photo), new Set(item?.photos)];
  const distances = new Map(
    photos.map((other, index) => [other, Math.abs(index - photoIndex) - 1e6 * memberIds.has(other.id)]),
  );
  return photos.toSorted((a, b) => distances.get(a) - distances.get(b));
}

function getSavedPoints(photoA, photoB) {
  const pair = store.document.controlPoints.find(
    ({ photos }) => photos.includes(photoA.id) && photos.includes(photoB.id),
  );
  return [photoA, photoB].map(
    ({ id }) => pair?.points.map((coordinates) => coordinates.slice(2 * pair.photos.indexOf(id)).slice(0, 2)) ?? [],
  );
}
