// The model's view of a picture: fetching it, and drawing it rotated and with noise.

import { Failure, fetchJson } from "./server.js";

export const fromBase64 = (text) => Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
const megabytes = (bytes) => `${Number((bytes / 1e6).toFixed(2))} MB`;

export async function loadView(model, file, signal) {
  // Left to fetch, either of these faults would look like a server that cannot be reached.
  if (file.size > model.max_body_bytes) {
    const limit = megabytes(model.max_body_bytes);
    throw new Failure(`${file.name} is ${megabytes(file.size)}; the limit is ${limit}. Resize it, or raise --max-body-mb.`);
  }
  const content = await file.arrayBuffer().catch(() => {
    throw new Failure(`${file.name} cannot be read. It may be a folder, or have been moved.`);
  });
  const form = new FormData();
  form.append("file", new Blob([content]), file.name);
  const reply = await fetchJson("page/view", model.query, signal, form);
  const png = new Blob([fromBase64(reply.png)]);
  const bitmap = await createImageBitmap(png);
  signal.throwIfAborted();
  return { file, png, bitmap, reviewReason: reply.review_reason };
}

// Gives the picture as PNG files: `clean` before the noise, and `noisy` as it is shown, if there is any.
export async function draw(canvas, view, degrees, variance, { background, input_shape: [channels] }) {
  const snapshot = () => new Promise((resolve) => canvas.toBlob(resolve));
  drawRotated(canvas, view.bitmap, degrees, background ?? [0, 0, 0]);
  const clean = degrees ? snapshot() : view.png;
  if (!variance) return { clean: await clean };
  // One draw for each picture, so that only the controls change the answer.
  view.noise ??= Float32Array.from({ length: canvas.width * canvas.height * channels }, normal);
  addNoise(canvas, view.noise, Math.sqrt(variance), channels);
  const noisy = snapshot();
  return { clean: await clean, noisy: await noisy };
}

const normal = () => Math.sqrt(-2 * Math.log(1 - Math.random())) * Math.cos(2 * Math.PI * Math.random());

function drawRotated(canvas, bitmap, degrees, [red, green, blue]) {
  const { width, height } = bitmap;
  Object.assign(canvas, { width, height });
  canvas.classList.toggle("coarse", width <= 96);
  const context = canvas.getContext("2d", { willReadFrequently: true });
  context.fillStyle = `rgb(${red} ${green} ${blue})`;
  context.fillRect(0, 0, width, height);
  context.translate(width / 2, height / 2);
  context.rotate((degrees * Math.PI) / 180);
  context.drawImage(bitmap, -width / 2, -height / 2);
}

function addNoise(canvas, noise, deviation, channels) {
  const context = canvas.getContext("2d");
  const pixels = context.getImageData(0, 0, canvas.width, canvas.height);
  for (let pixel = 0; pixel < canvas.width * canvas.height; pixel++) {
    for (let colour = 0; colour < 3; colour++) {
      pixels.data[4 * pixel + colour] += 255 * deviation * noise[channels * pixel + (colour % channels)];
    }
  }
  context.putImageData(pixels, 0, 0);
}
