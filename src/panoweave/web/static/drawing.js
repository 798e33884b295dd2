// Overlay drawing primitives, outlined for contrast on any photo. Coordinates are in screen pixels.

export const WARNING_COLOR = "#ff5c4d";

export const getIndexColor = (index) => `hsl(${(200 + index * 137) % 360} 85% 70%)`;

/** A null entry in `screenPoints` starts a new subpath. */
export function drawPolyline(context, screenPoints, color, width = 1.5) {
  context.beginPath();
  screenPoints.forEach(
    (screenPoint, index) => screenPoint && context[screenPoints[index - 1] ? "lineTo" : "moveTo"](...screenPoint),
  );
  for (const [strokeStyle, lineWidth] of [
    ["#0007", width + 2],
    [color, width],
  ]) {
    Object.assign(context, { strokeStyle, lineWidth, lineJoin: "round" }).stroke();
  }
}

export function drawCircle(context, center, radius, color) {
  const angles = Array.from({ length: 49 }, (_, index) => (index * Math.PI) / 24);
  drawPolyline(
    context,
    angles.map((angle) => [center[0] + radius * Math.cos(angle), center[1] + radius * Math.sin(angle)]),
    color,
  );
}

export function drawLabel(context, [x, y], text, color) {
  Object.assign(context, { font: "600 11px system-ui, sans-serif", textAlign: "center", textBaseline: "middle" });
  const halfWidth = Math.max(10, context.measureText(text).width / 2 + 5);
  context.beginPath();
  context.roundRect(x - halfWidth, y - 10, 2 * halfWidth, 20, 10);
  Object.assign(context, { fillStyle: color }).fill();
  Object.assign(context, { fillStyle: "#111" }).fillText(text, x, y + 0.5);
}
