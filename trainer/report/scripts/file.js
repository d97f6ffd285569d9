// The report file: the story and its images are in the page.

const stored = JSON.parse(document.getElementById("story").textContent);

function storedPicture(jobId, name, alt, isVideo) {
  const image = stored.images[name];
  if (isVideo) return image ? player(`data:video/mp4;base64,${image}`, alt) : gap("This video is not in this file.");
  return image ? thumbnail(`data:image/webp;base64,${image}`, alt) : gap("This picture is not in the store.");
}

function redraw() {
  renderWithCharts(document.querySelector("main"), jobPage(stored, { picture: storedPicture }));
}

document.title = `${stored.status.job_id} · train-lora`;
redraw();
