// The report: the story and its images are in the page.

const stored = JSON.parse(document.getElementById("story").textContent);
jobView(document.querySelector("main"), {
  picture: (name, alt) => stored.images[name] && element("img", { alt, src: `data:image/webp;base64,${stored.images[name]}` }),
})(stored);
