// Draws the model's view of a picture on the canvas.

export function drawRotated(canvas, view, degrees, [red, green, blue]) {
  Object.assign(canvas, { width: view.width, height: view.height });
  const context = canvas.getContext("2d", { willReadFrequently: true });
  context.fillStyle = `rgb(${red} ${green} ${blue})`;
  context.fillRect(0, 0, view.width, view.height);
  context.translate(view.width / 2, view.height / 2);
  context.rotate((degrees * Math.PI) / 180);
  context.drawImage(view, -view.width / 2, -view.height / 2);
}

// One draw of the noise, for the eye only: the model gets the clean pixels and the noise's variance.
export function addNoise(canvas, deviation, channels) {
  const context = canvas.getContext("2d");
  const pixels = context.getImageData(0, 0, canvas.width, canvas.height);
  const normal = () => Math.sqrt(-2 * Math.log(1 - Math.random())) * Math.cos(2 * Math.PI * Math.random());
  for (let start = 0; start < pixels.data.length; start += 4) {
    const grey = normal();
    for (let i = start; i < start + 3; i++) {
      pixels.data[i] += 255 * deviation * (channels === 1 ? grey : normal());
    }
  }
  context.putImageData(pixels, 0, 0);
}
