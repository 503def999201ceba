// Label positions, by the same rules as model/processing/label_layout.py.

const SMALL_BOX_AREA_RATIO = 5; // a label may overlap only boxes of at least this many times its area

const clamp = (value, max) => Math.max(0, Math.min(value, max));

const intersects = (a, b) => a.left < b.right && a.right > b.left && a.top < b.bottom && a.bottom > b.top;

/** Return a DOMRect of this size next to `box` and inside `bounds` that intersects no obstacle, if there is one. */
function findFreeRectangle(box, { width, height }, bounds, obstacles) {
  if (width > bounds.width || height > bounds.height) return undefined;
  return [
    [box.left, box.top - height],
    [box.right - width, box.top - height],
    [box.left, box.bottom],
    [box.right - width, box.bottom],
    [box.right, box.top],
    [box.left - width, box.top],
    [box.left, box.top],
  ]
    .map(([x, y]) => new DOMRect(clamp(x, bounds.width - width), clamp(y, bounds.height - height), width, height))
    .find((candidate) => !obstacles.some((obstacle) => intersects(candidate, obstacle)));
}

/** Position each of `labels` next to its element in `boxes`, or hide it. Earlier labels go first. */
export function layOutLabels(container, boxes, labels) {
  const bounds = container.getBoundingClientRect();
  const measure = (node) => {
    const { x, y, width, height } = node.getBoundingClientRect();
    return new DOMRect(x - bounds.x, y - bounds.y, width, height);
  };
  // Read all geometry before writing any, so the browser computes the layout once.
  const [boxRectangles, sizes, placed] = [Array.from(boxes, measure), Array.from(labels, measure), []];
  sizes.forEach((size, index) => {
    const maxArea = SMALL_BOX_AREA_RATIO * size.width * size.height;
    const obstacles = [...placed, ...boxRectangles.filter((box) => box.width * box.height < maxArea)];
    const rectangle = findFreeRectangle(boxRectangles[index], size, bounds, obstacles);
    labels[index].style.visibility = rectangle ? "" : "hidden";
    labels[index].style.translate = rectangle ? `${rectangle.x}px ${rectangle.y}px` : "";
    if (rectangle) placed.push(rectangle);
  });
}
