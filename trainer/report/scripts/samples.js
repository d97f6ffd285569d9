// What went into a job and what came out: its data, its samples, and the files to download.
// `media` gives `picture(jobId, name, alt, isVideo)` and, on a live page, `download(jobId, file, step, label)`.

function enlarge(src, alt) {
  const dialog = document.querySelector("dialog");
  dialog.onclick = () => dialog.close();
  render(dialog, [h("img", { src, alt }), h("p", { class: "text" }, alt), h("button", {}, "Close")]);
  dialog.showModal();
}

const thumbnail = (src, alt) =>
  h("button", { class: "picture", onclick: () => enlarge(src, alt) }, h("img", { src, alt }));
const player = (src, label) =>
  h("video", { class: "picture", src, "aria-label": label, controls: "", loop: "", playsinline: "", preload: "metadata" });
const gap = (words, drawn) => h("div", { class: "picture quiet", drawn }, words);
const distinct = (values) => [...new Set(values)];

function sampleAt({ status, samples }, step, prompt, media) {
  const found = samples.find((sample) => sample.step === step && sample.prompt === prompt);
  if (!found) return quiet(NOTHING);
  return found.image ? media.picture(status.job_id, found.image, prompt, "video_bytes" in found) : text(found.text);
}

// The snapshots, then the finished adapter. `snapshot` is the step by which the server is asked for a snapshot's file.
function adaptersOf({ status }) {
  const finished = status.artifacts ? [{ step: status.step, artifacts: status.artifacts }] : [];
  return [...status.snapshots.map((each) => ({ ...each, snapshot: each.step })), ...finished];
}

function formatOf({ name }) {
  if (name.endsWith(".kohya.safetensors")) return "kohya";
  const formats = {
    "pytorch_lora_weights.safetensors": "diffusers",
    "adapter_model.safetensors": "weights",
    "adapter_config.json": "config",
  };
  return formats[name];
}

function downloadsAt(story, step, media) {
  const adapter = adaptersOf(story).findLast((each) => each.step === step);
  if (!adapter || !media.download) return null;
  const button = (file) => media.download(story.status.job_id, file, adapter.snapshot, `↓ ${formatOf(file)}`);
  return h("div", { class: "buttons" }, adapter.artifacts.filter(formatOf).map(button));
}

function samplesSection(story, media) {
  const steps = distinct(story.samples.map(({ step }) => step));
  const headings = steps.map((step) => ({ key: step, content: [`Step ${step}`, downloadsAt(story, step, media)] }));
  const rows = distinct(story.samples.map(({ prompt }) => prompt)).map((prompt) => ({
    key: prompt,
    title: prompt,
    contents: steps.map((step) => sampleAt(story, step, prompt, media)),
  }));
  const startAtNewest = (element, isNew) => isNew && element.scrollTo(element.scrollWidth, 0);
  if (steps.length === 0) return null;
  return section("Samples", grid("samples", headings, rows, startAtNewest));
}

function previewedText({ source, tokens, pieces, shortened }) {
  const piece = ([content, isTrained]) => h(isTrained ? "mark" : "span", {}, content);
  return [quiet(`${source} · ${count(tokens)} tokens`), h("pre", {}, pieces.map(piece), shortened && quiet(" …"))];
}

function previewedImage({ source, size: [width, height, frames], repeats, caption, controls, is_model_caption }) {
  const times = repeats === 1 ? "once" : `${repeats} times`;
  const facts = [
    source,
    `${width} × ${height}`,
    frames && `${frames} frames`,
    controls && (controls.length === 1 ? "1 control image" : `${controls.length} control images`),
    `${times} an epoch`,
    is_model_caption && "captioned by a model",
  ];
  return [quiet(facts.filter(Boolean).join(" · ")), h("pre", {}, caption || quiet("no caption"))];
}

function previewSection({ preview }) {
  if (preview.length === 0) return null;
  const entry = (each) => h("div", { class: "preview" }, each.pieces ? previewedText(each) : previewedImage(each));
  const key = h("p", { class: "quiet" }, "The loss counts only the ", h("mark", {}, "marked"), " text.");
  return section("The data, as the model sees it", preview.some(({ pieces }) => pieces) && key, preview.map(entry));
}

function captionsSection({ captions }) {
  if (!captions?.rows.length) return null;
  const { model, prompt, rows, all_at } = captions;
  return section(
    "Captions written by a model",
    h("p", { class: "quiet" }, `${model} was asked: “${prompt}” Its answers may be wrong.`),
    table("captions", rows.map((row, place) => ({ ...row, place })), "place", {
      File: ({ source }) => text(source),
      Caption: ({ caption }) => text(caption),
    }),
    all_at && h("p", { class: "quiet" }, `These are ${rows.length} of them. All are in ${all_at}`),
  );
}

function filesSection({ status }, media) {
  if (!status.artifacts) return null;
  return section(
    "Files",
    table("files", status.artifacts, "name", {
      Name: (file) => (media.download ? media.download(status.job_id, file, undefined, file.name) : text(file.name)),
      Size: (file) => size(file.bytes),
      "SHA-256": (file) => h("span", { class: "hash" }, file.sha256),
    }),
  );
}

function snapshotsSection({ status }, media) {
  const { snapshots } = status;
  const file = (step) => (each) =>
    media.download ? media.download(status.job_id, each, step, each.name) : h("span", {}, each.name);
  if (snapshots.length === 0) return null;
  return section(
    "Snapshots",
    table("snapshots", snapshots, "step", {
      Step: ({ step }) => `Step ${step}`,
      Size: ({ artifacts }) => size(artifacts.reduce((sum, { bytes }) => sum + bytes, 0)),
      Files: ({ step, artifacts }) => h("div", { class: "buttons" }, artifacts.map(file(step))),
    }),
  );
}
