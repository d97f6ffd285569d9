// One job's page, from its story. It is the same in a report file and live.

// The mean loss of the first and of the last tenth of the steps.
function trainingTrend(losses) {
  const points = finalPoints(losses);
  const tenth = Math.ceil(points.length / 10);
  return tenth ? [meanOf(points.slice(0, tenth)), meanOf(points.slice(-tenth))] : [];
}

function lossTile({ losses, validations }) {
  const arrow = (values) => values.map((value) => figure(value, 3)).join(" → ") || NOTHING;
  if (validations.length > 1)
    return tile("Validation loss", arrow([validations[0][1], validations.at(-1)[1]]), "first and last");
  return tile("Training loss", arrow(trainingTrend(losses)), "first and last tenth");
}

function tiles(story) {
  const { status, account, attempts } = story;
  const faults = attempts.filter(({ outcome }) => ["crashed", "lost"].includes(outcome)).length;
  const share = account.total_seconds ? Math.round((100 * account.training_seconds) / account.total_seconds) : 0;
  if (attempts.length === 0) return null;
  return h(
    "div",
    { class: "tiles" },
    tile(
      "Step",
      status.total_steps ? `${status.step} of ${status.total_steps}` : status.step,
      `${status.durable_step} saved`,
    ),
    lossTile(story),
    tile("Attempts", attempts.length, `${faults || "none"} died`),
    tile("Time", duration(account.total_seconds), `${share}% of it training`),
    "total_dollars" in account && tile("Cost", dollars(account.total_dollars), `at $${account.price_per_hour} an hour`),
  );
}

function curveSections(story) {
  const loss = curveChart("losses", lossCurve(story), 280);
  const others = Object.entries(story.metrics).map(([name, curve]) => [
    spaced(name),
    curveChart(`metric-${name}`, curve, 200),
  ]);
  return [loss && section("Loss", loss), chartsSection("Metrics", others)];
}

function warningsSection({ warnings }) {
  if (warnings.length === 0) return null;
  return section(
    "Warnings",
    table("warnings", warnings, null, {
      Attempt: ({ attempt }) => attempt,
      Code: ({ code }) => code,
      Message: ({ message }) => text(message),
    }),
  );
}

const settingWords = (value) => (typeof value === "string" ? value : JSON.stringify(value));

function settingsSection({ settings }) {
  const entries = Object.entries(settings).sort(([one], [other]) => one.localeCompare(other));
  const line = ([name, value]) => h("div", {}, quiet(name), " ", text(settingWords(value)));
  if (entries.length === 0) return null;
  return section("Settings", h("div", { class: "settings" }, entries.map(line)));
}

// Only a live page has `buttons`.
function jobPage(story, media, buttons) {
  const { status, model } = story;
  const origin = status.extends && quiet(["· goes on from ", buttons ? jobLink(status.extends) : status.extends]);
  return [
    h(
      "header",
      {},
      h("h1", {}, status.job_id),
      badge(condition(status)),
      quiet(activity(status)),
      h("div", { class: "buttons end" }, buttons ?? quiet(`as of ${when(story.made_at)}`)),
    ),
    h("div", { class: "about" }, quiet(model), origin, labelsOf(status)),
    notice(story, Boolean(buttons)),
    tiles(story),
    curveSections(story),
    samplesSection(story, media),
    filesSection(story, media),
    snapshotsSection(story, media),
    previewSection(story),
    captionsSection(story),
    attemptsSection(story),
    accountSection(story),
    warningsSection(story),
    settingsSection(story),
  ];
}
