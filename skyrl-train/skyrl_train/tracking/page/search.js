// The list of episodes: a step's groups, what a search finds, or one prompt through training.

const STOP_REASONS = ["stop", "length", "max_turns", "max_input_length", "max_sequence_length", "max_tokens", "max_seconds", "sandbox_limit", "failure"];
const ORDERS = { newest: "newest", oldest: "oldest", lowest: "lowest reward", highest: "highest reward", longest: "longest", gap: "largest gap" };

/** `shown` is told of each search that the list comes to show. */
class Episodes {
  constructor(shown) {
    const any = (options) => choice([["", "any"], ...options]);
    const bound = () => h("input.short", { type: "number", step: "any" });
    this.shown = shown;
    this.search = null; // until the reader chooses, the list follows the run's last step
    this.inputs = {
      run: choice([]),
      step: h("input.short", { type: "number", min: 0, placeholder: "all" }),
      text: h("input", { type: "search", maxLength: 1000, placeholder: "Search every message" }),
      phase: any([["train"], ["eval"]]),
      env: any([]),
      min_reward: bound(),
      max_reward: bound(),
      outcome: any(Object.entries(OUTCOMES)),
      stop_reason: any(STOP_REASONS.map((reason) => [reason])),
      failed: any([["true", "failed"], ["false", "scored"]]),
      order: choice(Object.entries(ORDERS)),
    };
    const names = ["Run", "Step", "Text", "Phase", "Environment", "Reward from", "Reward to", "Outcome", "Stop reason", "Failure", "Order"];
    const [run, step, text, ...filters] = Object.values(this.inputs).map((input, at) => field(names[at], input));
    text.classList.add("wide");
    this.runField = run;
    this.filters = h("details", h("summary", "Filters"), h("div.controls", filters));
    const held = [button("Lowest rewards", () => this.open({ run: this.inputs.run.value, order: "lowest" }))];
    const served = [text, button("Latest", () => this.open(null))];
    this.form = h("div", { onchange: (event) => this.changed(event.target) }, h("div.controls", run, step, HELD ? held : served), !HELD && this.filters);
    [this.status, this.list] = [h("p.status", { role: "status" }), h("div.list")];
    this.element = h("section.episodes", h("h2", "Episodes"), this.form, this.status, this.list);
    this.environments = new Set();
  }

  update(runs) {
    if (!this.runs) fill(this.inputs.run, runs.map((run, value) => h("option", { value }, run.name)));
    this.runField.hidden = runs.length < 2;
    const first = !this.runs;
    this.runs = runs;
    this.offer(runs.flatMap((run) => run.environments.map(([name]) => name)));
    const inUse = this.list.matches(":hover") || this.form.querySelector("input:focus, select:focus");
    if (first || !(this.search || inUse)) return this.open(this.search);
  }

  offer(environments) {
    for (const name of environments) {
      if (name && !this.environments.has(name)) this.inputs.env.append(h("option", { value: name }, name));
      this.environments.add(name);
    }
  }

  changed(input) {
    if (input === this.inputs.run && !this.search) return this.open(null);
    // A filter on the step that nobody chose, or a new text, is a question about the whole run.
    if (input === this.inputs.text || (!this.search && this.filters.contains(input))) this.inputs.step.value = "";
    const values = Object.entries(this.inputs).map(([name, each]) => [name, each.value]);
    const prompt = input === this.inputs.run ? null : this.search?.prompt_id;
    this.open({ ...Object.fromEntries(values), prompt_id: prompt });
  }

  async open(chosen) {
    const given = Object.entries(chosen ?? {}).filter(([, value]) => value !== "" && value != null);
    this.search = chosen && Object.fromEntries(given);
    const index = Number(this.search?.run ?? this.inputs.run.value);
    const run = this.runs[index] ? index : 0;
    const { run: _, ...search } = this.search ?? { step: this.runs[run].sampled };
    this.offer([search.env]);
    for (const [name, input] of Object.entries(this.inputs)) input.value = { order: "newest", ...search, run }[name] ?? "";
    const request = (this.request = {});
    if (this.runs[run].sampled == null) return fill(this.list), fill(this.status, "This run has no episodes.");
    this.element.ariaBusy = "true";
    if (chosen) fill(this.status, "Searching…");
    try {
      const page = HELD ? heldPage(this.runs[run], search) : await ask(`runs/${run}/episodes`, search);
      if (request !== this.request) return;
      const step = page.step ?? search.step;
      this.inputs.step.value = step ?? "";
      this.describe(page, step, search);
      fill(this.list, page.rewards && this.promptChart(run, page.rewards), this.groups(run, search, page));
      this.shown(this.search && { ...this.search, run }, step);
    } catch (error) {
      if (request !== this.request) return;
      fill(this.list);
      fill(this.status, h("span.down", error.message));
    }
    this.element.ariaBusy = "false";
  }

  describe(page, step, search) {
    const where = search.prompt_id ? " of this prompt" : step == null ? "" : ` at step ${step}`;
    const few = page.episodes.some((episode) => episode.trained == null);
    const why = HELD ? "A report holds a few samples; skyrl-train view shows every episode." : "Some steps kept only a few samples, without groups or tokens.";
    fill(this.status, h("b", counted(page.total, "episode") + where), few && h("span.faint", " " + why));
  }

  promptChart(run, rewards) {
    const view = { smoothing: 0, range: null, marks: [], zoom: (range) => ((view.range = range), chart.draw()) };
    const chart = new Chart("Mean reward of this prompt", view, (line, step) => this.open({ ...this.search, run, step }));
    const lines = ["train", "eval"].map((name, colour) => {
      const points = rewards.filter((point) => point.phase === name && point.reward_mean != null);
      return { name, colour, steps: points.map((point) => point.step), values: points.map((point) => point.reward_mean) };
    });
    chart.draw(lines);
    return chart.element;
  }

  /** Episodes in a row that are of one group go side by side under their prompt, the best first. */
  groups(run, search, page) {
    const groups = [];
    for (const episode of page.episodes) {
      const first = groups.at(-1)?.[0];
      if (first && ["step", "phase", "group"].every((key) => first[key] === episode[key])) groups.at(-1).push(episode);
      else groups.push([episode]);
    }
    this.offer(page.episodes.map((episode) => episode.env));
    const byStep = ["newest", "oldest"].includes(search.order ?? "newest");
    const elements = groups.map((group) => {
      const [first] = group;
      if (byStep) group.sort((a, b) => (b.reward ?? -Number.MAX_VALUE) - (a.reward ?? -Number.MAX_VALUE));
      const follow = () => this.open({ run, prompt_id: first.prompt_id, order: "oldest" });
      return h(
        "section.group",
        h("div.bar", h("span.faint", `step ${first.step} · ${first.phase} · ${first.env}`), first.prompt_id && !search.prompt_id && button("Follow this prompt", follow)),
        h("pre.prompt", marked(first.prompt, search.text)),
        picturesOf(first.pictures),
        first.ground_truth != null && h("pre.truth", h("span.faint", "ground truth "), marked(first.ground_truth, search.text)),
        h("div.cards", group.map((episode) => card(run, episode, search.text))),
      );
    });
    const more = page.next != null && button("More", async () => {
      more.disabled = true;
      const next = await ask(`runs/${run}/episodes`, { ...search, offset: page.next }).catch((error) => error);
      more.replaceWith(next instanceof Error ? h("p.down", next.message) : this.groups(run, search, next));
    });
    return h("div", elements, more);
  }
}

/** What a report can answer: its lowest rewards, or the samples of the closest step that it holds. */
function heldPage(run, search) {
  if (search.step == null || !run.samples.length) return { total: run.lowest.length, episodes: run.lowest };
  const { step } = run.samples[nearest(run.samples.map((sample) => sample.step), Number(search.step))];
  const episodes = run.samples.filter((sample) => sample.step === step);
  return { total: episodes.length, episodes, step };
}
