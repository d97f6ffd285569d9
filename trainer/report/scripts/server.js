// Requests to the server. The token stays in this tab, and travels only as a header.

const ANSWER_MILLISECONDS = 30_000;

class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

async function call(path, method = "GET") {
  const token = sessionStorage.getItem("token");
  const headers = token ? { authorization: `Bearer ${token}` } : {};
  const response = await fetch(path, { method, headers, signal: AbortSignal.timeout(ANSWER_MILLISECONDS) });
  if (response.ok) return response;
  const isOurs = response.headers.get("content-type") === "application/json"; // a proxy's error page is not
  throw new Refusal(
    response.status,
    isOurs ? (await response.json()).detail : `The server answered ${response.status}`,
  );
}

const read = async (path) => (await call(path)).json();
const at = (route, ...names) => [route, ...names.map(encodeURIComponent)].join("/");
const reasonOf = (error) => (error instanceof Refusal ? sentence(error.message) : "The server does not answer.");

// Pictures are fetched as they come into view. Each has a `url` or `hasFailed`, or is on its way.
const pictures = new Map();
const pictureWatcher = new IntersectionObserver(
  (entries) => {
    entries.filter(({ isIntersecting }) => isIntersecting).forEach(({ target }) => fetchPicture(target.dataset.path));
  },
  { rootMargin: "600px" },
);

async function fetchPicture(path) {
  if (pictures.has(path)) return;
  const entry = {};
  pictures.set(path, entry);
  try {
    entry.url = URL.createObjectURL(await (await call(path)).blob());
  } catch {
    entry.hasFailed = true;
  }
  redraw();
}

function retryPictures() {
  for (const [path, { hasFailed }] of pictures) {
    if (hasFailed) pictures.delete(path);
  }
  pictureWatcher.disconnect(); // the next redraw watches the gaps afresh, which fetches those in view
}

function forgetPictures() {
  pictures.forEach(({ url }) => URL.revokeObjectURL(url));
  pictures.clear();
  pictureWatcher.disconnect();
}

function livePicture(jobId, name, alt, isVideo) {
  const path = at("samples", jobId, name);
  const entry = pictures.get(path);
  if (entry?.url) return (isVideo ? player : thumbnail)(entry.url, alt);
  if (entry?.hasFailed) return gap("This picture did not arrive. Trying again…");
  return gap("", (element) => {
    element.dataset.path = path;
    pictureWatcher.observe(element);
  });
}
