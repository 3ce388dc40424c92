"use strict";

// The inverse of each display transform's tone curve, and the curve itself, both on [0, 1].
function makeToneCurve(name) {
  if (name === "srgb") {
    return {
      decode: (x) => (x <= 0.04045 ? x / 12.92 : ((x + 0.055) / 1.055) ** 2.4),
      encode: (x) => (x <= 0.0031308 ? 12.92 * x : 1.055 * x ** (1 / 2.4) - 0.055),
    };
  }
  const gain = Number(name);
  return {
    decode: (x) => x / (gain - (gain - 1) * x),
    encode: (x) => (gain * x) / (1 + (gain - 1) * x),
  };
}

async function decodeImage(image) {
  await image.decode();
  const { naturalWidth: width, naturalHeight: height } = image;
  const context = new OffscreenCanvas(width, height).getContext("2d", { willReadFrequently: true });
  context.drawImage(image, 0, 0);
  return context.getImageData(0, 0, width, height);
}

// Returns base + luma × (the change's luma) + chroma × (its chroma), in the image's own values.
// Where the displayed channels are not the image's, the layers `luma` and `chroma` hold the results
// with one component changed, and the four layers are interpolated.
function blendLayers(layers, luma, chroma, toneCurve) {
  const values = Float64Array.from({ length: 256 }, (_, sample) => toneCurve.decode(sample / 255));
  const base = (layers.base ?? layers.before).data, after = layers.after.data;
  const lumaOnly = layers.luma?.data, chromaOnly = layers.chroma?.data;
  const result = new ImageData(layers.after.width, layers.after.height), samples = result.data;
  for (let pixel = 0; pixel < samples.length; pixel += 4) {
    let meanChange = 0;
    for (let i = pixel; i < pixel + 3; i++) meanChange += (values[after[i]] - values[base[i]]) / 3;
    for (let i = pixel; i < pixel + 3; i++) {
      const start = values[base[i]], change = values[after[i]] - start;
      const lumaChange = lumaOnly ? values[lumaOnly[i]] - start : meanChange;
      const chromaChange = chromaOnly ? values[chromaOnly[i]] - start : change - meanChange;
      const value = start + luma * lumaChange + chroma * chromaChange
        + luma * chroma * (change - lumaChange - chromaChange);
      samples[i] = 255 * toneCurve.encode(Math.min(Math.max(value, 0), 1));
    }
    samples[pixel + 3] = 255;
  }
  return result;
}

// Returns the chosen total strengths, by name. A range input would round the run's own value.
function getStrengths(section) {
  const sliders = [...section.querySelectorAll(".strength input")];
  return Object.fromEntries(sliders.map((slider) => [slider.name, Number(slider.dataset.value)]));
}

const decodedLayers = new WeakMap();  // a promise of ImageData by name, for each frame element

async function drawFrame(frame) {
  const { dataset } = frame.closest(".preview");
  const getFractions = () => {
    const chosen = getStrengths(frame.closest("section"));
    const strengths = JSON.parse(dataset.strengths);
    return ["luma", "chroma"].filter((name) => name in strengths).map(
      (name) => (strengths[name] && name in chosen ? chosen[name] / strengths[name] : 1));
  };
  if (!decodedLayers.has(frame)) {
    if (getFractions().every((fraction) => fraction === 1)) return;
    const images = [...frame.querySelectorAll("img:is(.before, .after, .base, .luma, .chroma)")];
    const entries = images.map(async (image) => [image.className, await decodeImage(image)]);
    decodedLayers.set(frame, Promise.all(entries).then(Object.fromEntries));
  }
  const layers = await decodedLayers.get(frame);
  if (!frame.querySelector("canvas")) {
    const { width, height } = layers.after;
    const canvas = Object.assign(document.createElement("canvas"), { width, height });
    Object.assign(canvas, { className: "after", role: "img", ariaLabel: "After" });
    frame.querySelector(".after").replaceWith(canvas);
  }
  const [luma, chroma = luma] = getFractions();  // a grey group has one component
  const result = blendLayers(layers, luma, chroma, makeToneCurve(dataset.toneCurve));
  frame.querySelector("canvas").getContext("2d").putImageData(result, 0, 0);
}

function drawSection(section) {
  section.querySelectorAll(".crop [data-frame]:not([hidden])").forEach(drawFrame);
}

function showCommand(section) {
  const paragraph = section.querySelector(".command");
  if (!paragraph) return;
  const totals = Object.entries(getStrengths(section));
  // One slider is --strength, since unequal --luma and --chroma declare the channels to be colours.
  const strength = totals.length === 1 ? totals[0][1] : Number(paragraph.dataset.strength);
  const factors = totals.length === 1 ? [] : totals.map(([name, total]) => [name, total / strength]);
  const flags = [["strength", strength], ...factors]
    .filter(([, value]) => value !== 1)
    .map(([name, value]) => `--${name} ${Number(value.toPrecision(6))}`);
  const command = paragraph.dataset.command || document.body.dataset.command;
  paragraph.hidden = !command;
  paragraph.querySelector("code").textContent = [command, ...flags].join(" ");
}

addEventListener("input", ({ target }) => {
  const section = target.closest("section"), output = target.closest("label")?.querySelector("output");
  if (target.matches(".split")) {
    target.parentElement.style.setProperty("--split", `${target.value}%`);
  } else if (target.closest(".stepper")) {
    const frames = target.closest(".preview").querySelectorAll(".crop [data-frame]");
    output.value = frames[target.value].dataset.frame;
    for (const frame of frames) frame.hidden = frame.dataset.frame !== output.value;
    drawSection(section);
  } else if (target.closest(".strength")) {
    output.value = target.dataset.value = target.value;
    showCommand(section);
    drawSection(section);
  }
});

// A long batch blends only the sections that are scrolled into view.
const observer = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    if (isIntersecting) drawSection(target);
  }
}, { rootMargin: "100%" });
for (const section of document.querySelectorAll("section")) {
  showCommand(section);
  observer.observe(section);
}
