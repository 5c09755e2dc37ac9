// Lays the page out, and keeps it up with the runs.

const POLL_MILLISECONDS = 2000;

const episodes = new Episodes((search, step) => {
  curves.set({ step: step == null ? null : Number(step) });
  if (!HELD) history.replaceState(null, "", "#" + new URLSearchParams(search ?? {})); // so that a link or a reload finds it
});
const curves = new Curves(openEpisodes);
const parts = { header: h("header"), trouble: h("p.down", { role: "alert" }), notices: h("div"), differences: h("section"), tables: h("div"), configs: h("section") };
const pace = h("section", h("h2", "Pace"), curves.grids.pace);

document.body.append(
  parts.header,
  parts.trouble,
  parts.notices,
  h(
    "main",
    h("div.first", h("section", h("h2", "Curves"), curves.controls, curves.grids.headlines), parts.differences),
    episodes.element,
    h("div.rest", pace, parts.tables, curves.more, parts.configs),
  ),
);

async function openEpisodes(search) {
  await episodes.open(search);
  episodes.element.scrollTop = 0;
  const { top } = episodes.element.getBoundingClientRect();
  if (top < 0 || top > innerHeight / 2) episodes.element.scrollIntoView();
}

/** Fills a part anew only if what it shows has changed, so that what the reader opened or selected stays. */
function keep(element, data, make) {
  const stamp = JSON.stringify(data);
  if (element.stamp !== stamp) fill(element, make()).stamp = stamp;
}

/** Only the first notice starts with its examples open, so that several do not push the curves far down. */
function notice(run, name, { text, search, examples = [] }, open) {
  const words = [name && h("b", name + ": "), name || /^\w+\//.test(text) ? text : text[0].toUpperCase() + text.slice(1), "."];
  if (!examples.length) return h("div.notice", words);
  const cards = h("div.cards", examples.map((episode) => card(run, episode)));
  const all = !HELD && button("Show these episodes", () => openEpisodes({ run, ...search }));
  return h("details.notice", { open }, h("summary", words), cards, all);
}

async function show(overview) {
  const { runs, running, differences, columns } = overview;
  const several = runs.length > 1;
  const state = (run, at) => [run.step == null ? "no step yet" : `step ${run.step}`, running && (running[at] ? "running" : "not running")];
  document.title = printable(runs.map((run) => run.name).join(", "));
  fill(parts.header, runs.map((run, at) => h("h1", several && swatch(at), run.name, h("span.faint", state(run, at).filter(Boolean).join(", ")))));
  const opened = [...parts.notices.children].map((each) => each.open);
  keep(parts.notices, runs.map((run) => run.notices), () => runs.map((run, at) => run.notices.map((each, place) => notice(at, several && run.name, each, at + place === 0))));
  [...parts.notices.children].forEach((each, at) => (each.open = opened[at] ?? each.open));
  keep(parts.differences, differences, () => {
    const listed = differences.length ? table(["key", ...runs.map((run) => run.name)], differences) : h("p.faint", "None.");
    return several && [h("h2", "Settings that differ"), listed];
  });
  keep(parts.tables, runs.map((run) => run.environments), () =>
    runs.map((run) => run.environments.length > 0 && h("section", h("h2", "Environments", several && ` of ${run.name}`), table(columns, run.environments))),
  );
  keep(parts.configs, runs.map((run) => run.config), () => [h("h2", "Config"), runs.map((run) => h("details", h("summary", run.name), h("pre", run.config)))]);
  pace.hidden = !overview.charts.pace.length;
  await Promise.all([curves.update(overview), episodes.update(runs)]);
}

async function follow(seen) {
  try {
    const overview = await ask("runs", { seen });
    if (overview) await show(overview);
    seen = overview?.stamp ?? seen;
    fill(parts.trouble);
  } catch (error) {
    fill(parts.trouble, error.message);
  }
  setTimeout(follow, POLL_MILLISECONDS, seen);
}

if (HELD) {
  show(HELD);
} else {
  const linked = () => (location.hash.length > 1 ? Object.fromEntries(new URLSearchParams(location.hash.slice(1))) : null);
  episodes.search = linked();
  addEventListener("hashchange", () => episodes.open(linked()));
  follow("");
}
