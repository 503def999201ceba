// The region of interest: x1, y1, x2, y2 as fractions of the image's width and height.

const MIN_REGION_SIDE = 8; // in CSS pixels; a smaller drag is a click, and changes nothing

/**
 * Let the mouse, a pen or a finger drag a region on `element`.
 * Calls `onDrag(region)` during a drag, then `onEnd(region)`, with no region if the drag is canceled or too small.
 */
export function listenForRegionDrag(element, onDrag, onEnd) {
  const getPoint = (event) => {
    const { x, y, width, height } = element.getBoundingClientRect();
    return [(event.clientX - x) / width, (event.clientY - y) / height].map((value) => Math.max(0, Math.min(value, 1)));
  };
  element.onpointerdown = (downEvent) => {
    if (!downEvent.isPrimary || downEvent.button !== 0) return;
    const [startX, startY] = getPoint(downEvent);
    const getRegion = (event) => {
      const [x, y] = getPoint(event);
      const region = { x1: Math.min(startX, x), y1: Math.min(startY, y), x2: Math.max(startX, x), y2: Math.max(startY, y) };
      const side = Math.min((region.x2 - region.x1) * element.clientWidth, (region.y2 - region.y1) * element.clientHeight);
      return side >= MIN_REGION_SIDE ? region : undefined;
    };
    element.setPointerCapture(downEvent.pointerId);
    element.onpointermove = (event) => event.isPrimary && onDrag(getRegion(event));
    element.onpointerup = element.onpointercancel = (event) => {
      if (!event.isPrimary) return;
      element.onpointermove = element.onpointerup = element.onpointercancel = null;
      onEnd(event.type === "pointerup" ? getRegion(event) : undefined);
    };
  };
}

/** Return the `roi` option for `region` of an image of this size, rounded outward to whole pixels. */
export function formatRegion({ x1, y1, x2, y2 }, { width, height }) {
  return [Math.floor(x1 * width), Math.floor(y1 * height), Math.ceil(x2 * width), Math.ceil(y2 * height)].join();
}
