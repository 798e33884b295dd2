// The tiles of one scene, as images positioned with CSS transforms. WebGL rejects images from file:// URLs.
import { clamp, createScaleTranslation, multiplyMatrices, transformPoint } from "./cameras.js";

const MAX_CONCURRENT_LOADS = 3; // browsers allow six connections per host; the page needs the rest
const TILE_BLEED = 0.6; // tile overlap in screen pixels, which hides hairline gaps

/** Return the time in milliseconds until a request is sent again, after `failureCount` failures. */
export const getRetryDelay = (failureCount) => Math.min(250 * 2 ** failureCount, 15000);

/** Return the level at which a face is a single tile. Level 0 is full resolution. */
export const getCoarsestLevel = ({ size, tile }) => Math.max(0, Math.ceil(Math.log2(Math.max(...size) / tile)));

/**
 * A scene has `size` (of a face), `tile` (the tile size) and `url(face, level, column, row)`.
 * Optional: `overlap`, `sphere`, `pitches` (the pitch range with content, in degrees), and `hasAllTiles`, with which
 * a tile that fails is requested again.
 */
export class TileLayer {
  element = Object.assign(document.createElement("div"), { className: "tiles" });
  state = "loading"; // then "coarse" while finer tiles load, then "sharp"
  #tiles = new Map();

  constructor(scene, camera, onLoad) {
    Object.assign(this, { scene, camera, onLoad });
  }

  update() {
    const { camera } = this;
    const coarsestLevel = getCoarsestLevel(this.scene);
    const level = clamp(
      Math.floor(-Math.log2(camera.scale * camera.resolutionFactor * devicePixelRatio)),
      0,
      coarsestLevel,
    );
    const matrices = Object.fromEntries(camera.faces.map((face) => [face, camera.screenFromFace(face)]));
    const isVisible = (tile) => this.#isVisible(tile, matrices[tile.face]);
    const roots = camera.faces.map((face) => this.#getTile(face, coarsestLevel, 0, 0)).filter(isVisible);
    let targetTiles = roots;
    for (let parentLevel = coarsestLevel; parentLevel > level; parentLevel--)
      targetTiles = targetTiles.flatMap((tile) => this.#getChildren(tile)).filter(isVisible);

    const isComplete = (tiles) => tiles.every((tile) => tile.isComplete);
    this.state = isComplete(targetTiles) ? "sharp" : isComplete(roots) ? "coarse" : "loading";
    const requiredTiles = new Set([...roots, ...targetTiles]);
    for (const tile of this.#tiles.values()) {
      const isFallback = tile.isComplete && this.state !== "sharp" && isVisible(tile);
      if (!requiredTiles.has(tile) && !isFallback && (tile.level < coarsestLevel || !tile.isComplete))
        this.#removeTile(tile);
      else if (tile.isComplete) this.#positionTile(tile, matrices[tile.face], requiredTiles.has(tile) || isFallback);
    }
    const pendingTiles = (this.state === "loading" ? roots : targetTiles).filter((tile) => !tile.isComplete);
    let freeSlotCount =
      MAX_CONCURRENT_LOADS - [...this.#tiles.values()].filter((tile) => tile.image && !tile.isComplete).length;
    for (const tile of pendingTiles) if (!tile.image && freeSlotCount-- > 0) this.#loadTile(tile);
  }

  remove() {
    this.#tiles.forEach((tile) => this.#removeTile(tile));
    this.element.remove();
  }

  #getTile(face, level, column, row) {
    const { size, tile: tileSize, overlap = 0 } = this.scene;
    const key = [face, level, column, row].join();
    const createEdgeFunction = (cellOffset, padding) => (coordinate, axis) =>
      clamp(((coordinate + cellOffset) * tileSize + padding) * 2 ** level, 0, size[axis]);
    const [topLeft, bottomRight] = [createEdgeFunction(0, -overlap), createEdgeFunction(1, overlap)].map((getEdge) =>
      [column, row].map(getEdge),
    );
    return this.#tiles.get(key) ?? { key, face, level, column, row, topLeft, bottomRight };
  }

  #getChildren({ face, level, column, row }) {
    const { size, tile: tileSize } = this.scene;
    return [
      [0, 0],
      [1, 0],
      [0, 1],
      [1, 1],
    ]
      .map(([x, y]) => [2 * column + x, 2 * row + y])
      .filter((cell) => cell.every((coordinate, axis) => coordinate * tileSize * 2 ** (level - 1) < size[axis]))
      .map((cell) => this.#getTile(face, level - 1, ...cell));
  }

  #isVisible({ topLeft, bottomRight }, matrix) {
    const [width, height] = this.camera.viewportSize;
    const corners = [topLeft, bottomRight, [topLeft[0], bottomRight[1]], [bottomRight[0], topLeft[1]]].map((corner) =>
      transformPoint(matrix, corner),
    );
    const clipPlanes = [
      [1, 0, 0],
      [0, 1, 0],
      [0, 0, 1],
      [-1, 0, width],
      [0, -1, height],
    ];
    return clipPlanes.every((plane) => corners.some((corner) => transformPoint([plane], corner)[0] > 0));
  }

  #loadTile(tile) {
    const image = (tile.image = Object.assign(new Image(), { alt: "", draggable: false }));
    image.style.zIndex = 100 - tile.level;
    image.src = this.scene.url(tile.face, tile.level, tile.column, tile.row);
    this.#tiles.set(tile.key, tile);
    const finishLoad = (isLoaded) => {
      if (this.#tiles.get(tile.key) !== tile) return;
      if (isLoaded) this.element.append(image); // a cubemap omits its empty tiles
      tile.isComplete = true;
      this.onLoad();
    };
    image.onload = () => finishLoad(true);
    let failureCount = 0;
    const reloadTile = () => this.#tiles.get(tile.key) === tile && image.setAttribute("src", image.src);
    image.onerror = () => {
      finishLoad(false);
      if (this.scene.hasAllTiles) setTimeout(reloadTile, getRetryDelay(failureCount++));
    };
  }

  #positionTile({ image, topLeft, bottomRight }, matrix, isVisible) {
    image.hidden = !isVisible;
    const bleed = TILE_BLEED / this.camera.scale;
    const [scaleX, scaleY] = [image.naturalWidth, image.naturalHeight].map(
      (side, axis) => (bottomRight[axis] - topLeft[axis] + 2 * bleed) / side,
    );
    const [[a, b, c], [d, e, f], [g, h, i]] = multiplyMatrices(
      matrix,
      createScaleTranslation(scaleX, scaleY, topLeft[0] - bleed, topLeft[1] - bleed),
    );
    image.style.transform = `matrix3d(${[a, d, 0, g, b, e, 0, h, 0, 0, 1, 0, c, f, 0, i]})`;
  }

  #removeTile(tile) {
    this.#tiles.delete(tile.key);
    tile.image.remove();
    tile.image.removeAttribute("src");
  }
}
