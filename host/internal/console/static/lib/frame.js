// Whatever changes state calls redraw, and the console is drawn once in the next frame.

let draw = () => {};
let pending = false;

/** @param {() => void} drawAll */
export function onFrame(drawAll) {
  draw = drawAll;
}

export function redraw() {
  if (pending) return;
  pending = true;
  requestAnimationFrame(() => {
    pending = false;
    draw();
  });
}
