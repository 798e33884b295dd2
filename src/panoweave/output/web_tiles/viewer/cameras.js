// Cameras that map a scene to the screen. A scene is one planar face or the six faces of a cubemap.
// Matrices are 3 × 3 arrays of rows. x points right, y down and z forward.

const RADIANS_PER_DEGREE = Math.PI / 180;
const CUBE_FACE_ANGLES = { f: [0, 0], r: [90, 0], b: [180, 0], l: [-90, 0], u: [0, 90], d: [0, -90] }; // yaw, pitch
const MAX_SCALE = 4; // screen pixels per image pixel

export const clamp = (value, minimum, maximum) => Math.min(Math.max(value, minimum), maximum);
export const transformPoint = (matrix, [x, y, z = 1]) => matrix.map(([a, b, c]) => a * x + b * y + c * z);
const transposeMatrix = (matrix) => matrix.map((_, column) => matrix.map((row) => row[column]));
export const multiplyMatrices = (...matrices) =>
  matrices.reduce((a, b) => a.map((row) => transformPoint(transposeMatrix(b), row)));
export const createScaleTranslation = (scaleX, scaleY, x, y) => [
  [scaleX, 0, x],
  [0, scaleY, y],
  [0, 0, 1],
];

function createRotation(yaw, pitch) {
  const [cy, sy, cp, sp] = [yaw, pitch].flatMap((angle) => [Math.cos(angle), Math.sin(angle)]);
  return [
    [cy, sy * sp, sy * cp],
    [0, cp, -sp],
    [-sy, cy * sp, cy * cp],
  ];
}

/** A camera whose points are image pixels, with pixel centers at integer coordinates. */
export class FlatCamera {
  faces = ["flat"];
  resolutionFactor = 0.85; // multiplied by `scale`, gives the required tile resolution
  scale = 0; // screen pixels per image pixel
  center = [0, 0];
  isFitted = true;
  isPinned = false; // keeps the scale and center until the user moves the view

  constructor(scene, margin) {
    Object.assign(this, { scene, size: scene.size, margin });
  }

  get isZoomed() {
    const fillsViewport = this.size.some((side, axis) => side * this.scale > 1.2 * this.viewportSize[axis]);
    return !this.isFitted && (!this.isPinned || fillsViewport);
  }

  /** Show the same angles as `previous`. Both scenes have an `origin` (the center of view) and a `focal` length. */
  adoptView(previous) {
    const ratio = this.scene.focal / previous.scene.focal;
    this.center = previous.center.map(
      (coordinate, axis) => this.scene.origin[axis] + (coordinate - previous.scene.origin[axis]) * ratio,
    );
    Object.assign(this, { scale: previous.scale / ratio, isFitted: false, isPinned: true });
  }

  /** Set the viewport size, and clamp the scale and center so that the image stays visible. */
  constrainToViewport(viewportSize) {
    this.viewportSize = viewportSize;
    if (this.isPinned) return;
    const minScale = Math.min(
      ...viewportSize.map((side, axis) => Math.max(side - 2 * this.margin, 1) / this.size[axis]),
    );
    this.scale = this.isFitted ? minScale : clamp(this.scale, minScale, Math.max(MAX_SCALE, minScale));
    this.isFitted = this.scale === minScale;
    // When zoomed in, any point can be panned to the viewport center, where the Enter key clicks.
    const panFraction = clamp(this.scale / minScale - 1, 0, 1);
    this.center = this.size.map((side, axis) => {
      const maxOffset = Math.max(side / 2 - viewportSize[axis] / 2 / this.scale, (side / 2) * panFraction, 0);
      return clamp(this.center[axis], side / 2 - maxOffset, side / 2 + maxOffset);
    });
  }

  resetView() {
    [this.isFitted, this.isPinned] = [true, false];
  }

  pan(delta) {
    this.isPinned = false;
    this.center = this.center.map((coordinate, axis) => coordinate - delta[axis] / this.scale);
  }

  zoom(factor, screenPoint) {
    const offset = screenPoint.map((coordinate, axis) => coordinate - this.viewportSize[axis] / 2);
    this.pan(offset.map((coordinate) => -coordinate));
    this.scale = Math.min(this.scale * factor, Math.max(MAX_SCALE, this.scale));
    this.isFitted = false;
    this.pan(offset);
  }

  screenFromFace() {
    const [x, y] = this.viewportSize.map((side, axis) => side / 2 - this.center[axis] * this.scale);
    return createScaleTranslation(this.scale, this.scale, x, y);
  }

  toScreen([x, y]) {
    return transformPoint(this.screenFromFace(), [x + 0.5, y + 0.5]).slice(0, 2);
  }

  toImage(screenPoint) {
    return screenPoint.map(
      (coordinate, axis) => (coordinate - this.viewportSize[axis] / 2) / this.scale + this.center[axis] - 0.5,
    );
  }
}

/** A camera whose points are rays. */
export class SphereCamera {
  faces = Object.keys(CUBE_FACE_ANGLES);
  resolutionFactor = 1.2; // perspective magnifies the viewport edges
  yaw = 0;
  pitch = 0;
  focal = 0; // screen pixels; 0 until the viewport size is known

  /** Copy the orientation and focal length of `previousCamera` if it is also a `SphereCamera`. */
  constructor(scene, previousCamera) {
    this.halfSize = scene.size[0] / 2;
    this.pitches = (scene.pitches ?? [-90, 90]).map((pitch) => pitch * RADIANS_PER_DEGREE);
    if (previousCamera instanceof SphereCamera)
      [this.yaw, this.pitch, this.focal] = [previousCamera.yaw, previousCamera.pitch, previousCamera.focal];
  }

  get scale() {
    return this.focal / this.halfSize;
  }

  constrainToViewport(viewportSize) {
    this.viewportSize = viewportSize;
    const [minPitch, maxPitch] = this.pitches;
    const coveringFocal = maxPitch - minPitch < 2 ? viewportSize[1] / 2 / Math.tan((maxPitch - minPitch) / 2) : 0;
    const minFocal = Math.max(...viewportSize) / 3.5;
    this.focal = clamp(
      this.focal || Math.max(Math.max(...viewportSize) / 2, coveringFocal),
      minFocal,
      Math.max(MAX_SCALE * this.halfSize, minFocal),
    );
    const [bottomMargin, topMargin] = this.pitches.map((pitchLimit) =>
      Math.abs(pitchLimit) > 1.55 ? 0 : Math.atan(viewportSize[1] / 2 / this.focal),
    );
    this.pitch =
      minPitch + bottomMargin < maxPitch - topMargin
        ? clamp(this.pitch, minPitch + bottomMargin, maxPitch - topMargin)
        : (minPitch + maxPitch) / 2;
  }

  resetView() {
    this.yaw = this.pitch = this.focal = 0;
  }

  pan([x, y]) {
    this.yaw -= x / this.focal;
    this.pitch += y / this.focal;
  }

  zoom(factor, screenPoint) {
    const getAngles = () =>
      screenPoint.map((coordinate, axis) => Math.atan((coordinate - this.viewportSize[axis] / 2) / this.focal));
    const previousAngles = getAngles();
    this.focal *= factor;
    this.constrainToViewport(this.viewportSize);
    this.pan(getAngles().map((angle, axis) => (angle - previousAngles[axis]) * this.focal));
  }

  get screenFromWorld() {
    const intrinsics = createScaleTranslation(
      this.focal,
      this.focal,
      this.viewportSize[0] / 2,
      this.viewportSize[1] / 2,
    );
    return multiplyMatrices(intrinsics, transposeMatrix(createRotation(this.yaw, this.pitch)));
  }

  screenFromFace(face) {
    const [yaw, pitch] = CUBE_FACE_ANGLES[face].map((angle) => angle * RADIANS_PER_DEGREE);
    return multiplyMatrices(
      this.screenFromWorld,
      createRotation(yaw, pitch),
      createScaleTranslation(1 / this.halfSize, 1 / this.halfSize, -1, -1),
    );
  }

  /** Return the screen point of `ray`, or null if it is behind the camera. */
  toScreen(ray) {
    const [x, y, depth] = transformPoint(this.screenFromWorld, ray);
    return depth > 0.05 ? [x / depth, y / depth] : null;
  }
}
