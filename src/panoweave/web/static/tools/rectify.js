// The rectification tool. The fourth corner creates an item, which is updated whenever a corner moves.
import { createItemScene, createPhotoScene } from "../resources.js";
import {
  clearDraft,
  emitEvent,
  getDraftUndo,
  getItem,
  getPhoto,
  getPreference,
  setDraft,
  setPreference,
  store,
  submitEdit,
  updateRoute,
} from "../store.js";
import { createButton, createHint, createSection, createSegmentedControl, formatCount } from "../ui/dom.js";
import { createPhotoGrid, createPhotoSelect, getSelectedPhoto } from "./photo-selectors.js";
import { createPointEditor } from "./point-editor.js";

const SUBJECTS = { photo: "One photo", panorama: "The panorama" };

export function createRectifyTool(item, route) {
  const rectifiedItem = item?.corners ? item : null;
  const subject = getPreference("rectifySubject", "photo");
  const panorama = rectifiedItem ? getItem(item.sourceId) : subject === "panorama" && item;
  if (rectifiedItem?.sourceId && !panorama)
    return { face: "image", panel: createSection("Rectify", createHint("Its panorama was removed.")) };
  const photo = item ? getSelectedPhoto(item.photos, route.photo) : (getPhoto(route.photo) ?? store.document.photos[0]);
  const scene = panorama ? createItemScene(panorama, "uncropped") : createPhotoScene(photo);
  const storageKey = `corners ${scene.id}`;
  const corners = rectifiedItem?.corners ?? getPreference(storageKey, []);

  async function updateCorners(points) {
    if (!rectifiedItem) setDraft(storageKey, points);
    if (points.length < 4) return;
    const existingIds = store.document.items.map(({ id }) => id);
    const fields = { corners: sortClockwise(points), itemId: rectifiedItem?.id };
    const request = panorama
      ? submitEdit("RectifyPanorama", { sourceId: panorama.id, ...fields })
      : submitEdit("RectifyPhoto", { photoId: photo.id, ...fields });
    if (!(await request)) return emitEvent();
    const createdItem = store.document.items.find(({ id }) => !existingIds.includes(id));
    if (createdItem) {
      clearDraft(storageKey);
      updateRoute({ item: createdItem.id, photo: photo.id });
    }
  }

  const getOutline = (points) => (points.length < 3 ? points : [...sortClockwise(points), sortClockwise(points)[0]]);
  const paneTool = createPointEditor(scene, corners, updateCorners, { maxCount: 4, getOutline });
  const isNewFromPanorama = item && !rectifiedItem;
  return {
    face: rectifiedItem && "image",
    undo: !rectifiedItem && getDraftUndo(storageKey),
    panes: [{ caption: (panorama || photo).name, scene, paneTool }],
    panel: [
      createSection(
        "Rectify",
        isNewFromPanorama &&
          createSegmentedControl("What to rectify", SUBJECTS, subject, (value) =>
            setPreference("rectifySubject", value),
          ),
        createHint("Click the four corners of a page, a painting or a facade to get a fronto-parallel image of it."),
        createHint(
          corners.length < 4 ? `${formatCount(4 - corners.length, "corner")} to go.` : "Drag a corner to move it.",
        ),
        !rectifiedItem && createButton("Start again", () => setDraft(storageKey, []), { disabled: !corners.length }),
        !item && createPhotoSelect("Photo", "photo", photo),
      ),
      isNewFromPanorama && !panorama && createSection("Photo", createPhotoGrid(item.photos, photo)),
    ],
  };
}

/** Sort `points` clockwise from the top left, so that the corners may be clicked in any order. */
function sortClockwise(points) {
  const [x, y] = [0, 1].map((axis) => points.reduce((sum, point) => sum + point[axis], 0) / points.length);
  const sorted = points.toSorted((a, b) => Math.atan2(a[1] - y, a[0] - x) - Math.atan2(b[1] - y, b[0] - x));
  const sums = sorted.map((point) => point[0] + point[1]);
  const firstIndex = sums.indexOf(Math.min(...sums));
  return [...sorted.slice(firstIndex), ...sorted.slice(0, firstIndex)];
}
