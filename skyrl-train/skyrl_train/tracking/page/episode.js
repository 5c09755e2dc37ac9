// One episode: as a card among others, and in full with its turns and tokens.

const OUTCOMES = {
  solved: "solved",
  wrong_answers: "not solved",
  context_overflows: "context overflow",
  cut: "cut",
  timeouts: "timeout",
  errors: "error",
};
const TOKENS_AT_ONCE = 5000;

/** Without the rounding error that a reward at its group's mean is left with. */
function advantageOf({ advantage }) {
  return advantage && Math.abs(advantage) < 1e-12 ? 0 : advantage;
}

/** The figures that head an episode. */
function figuresOf(episode) {
  const [reward, advantage] = [episode.reward, advantageOf(episode)];
  const sign = advantage > 0 ? ".up" : advantage < 0 ? ".down" : "";
  return h(
    "div.figures",
    reward == null ? h("b.down", "not scored") : h("span", "reward ", h("b", number(reward))),
    advantage != null && h("span", "advantage ", h("b.advantage" + sign, signed(advantage))),
  );
}

function notesOf(episode) {
  const notes = [
    OUTCOMES[episode.outcome],
    episode.replies > 1 && counted(episode.replies, "turn"),
    episode.sampled_tokens > 0 && counted(episode.sampled_tokens, "token"),
    episode.stop_reason === "length" ? "cut off" : !["stop", "failure"].includes(episode.stop_reason) && episode.stop_reason,
    episode.phase === "train" && episode.trained === false && "not trained on",
    ...(episode.reward_parts ?? []).map(([name, value]) => `${name} ${number(value)}`),
  ];
  return h("div.faint", notes.filter(Boolean).join(" · "));
}

function card(run, episode, wanted) {
  const open = () => showEpisode(run, episode);
  const sign = episode.failure || advantageOf(episode) < 0 ? ".worse" : advantageOf(episode) > 0 ? ".better" : "";
  return h(
    "article.card" + sign,
    { tabIndex: 0, role: "button", onclick: () => getSelection().isCollapsed && open(), onkeyup: (event) => event.key === "Enter" && open() },
    figuresOf(episode),
    h("pre.reply", marked(episode.reply, wanted)),
    episode.found && h("pre.found", "…", marked(episode.found, wanted), "…"),
    episode.failure && h("pre.down", marked(episode.failure, wanted)),
    notesOf(episode),
  );
}

async function showEpisode(run, episode) {
  const body = h("div", "Loading…");
  const place = ["step " + episode.step, episode.phase, episode.env, episode.origin].filter(Boolean).join(" · ");
  const dialog = h("dialog", h("div.bar", h("h2", place), button("Close", () => dialog.close())), body);
  dialog.onclose = () => dialog.remove();
  dialog.onmousedown = (event) => event.target === dialog && dialog.close();
  document.body.appendChild(dialog).showModal();
  const load = (tokens) => ask(`runs/${run}/episode`, { step: episode.step, number: episode.episode, tokens });
  try {
    const whole = HELD ? episode : await load(false);
    const content = h("div", conversation(whole));
    const byToken = whole.turns?.length > 0 ? [["logprob", "tokens, by logprob"], ["gap", "tokens, by sampler–learner gap"]] : [];
    const views = choice([["", "messages"], ["written", "messages, as written"], ...byToken]);
    let withTokens;
    views.onchange = async () => {
      try {
        if (["", "written"].includes(views.value)) fill(content, conversation(whole, views.value === "written"));
        else fill(content, tokensOf((withTokens ??= await load(true)), views.value));
      } catch (error) {
        fill(content, h("p.down", error.message));
      }
    };
    fill(
      body,
      figuresOf(whole),
      notesOf({ ...episode, ...whole }),
      whole.ground_truth != null && block("ground truth", h("pre", whole.ground_truth)),
      whole.failure && block(["failure", whole.failure_kind].filter(Boolean).join(": "), h("pre.down", whole.failure)),
      whole.messages != null && h("div.controls", field("Show", views)),
      content,
    );
  } catch (error) {
    fill(body, h("p.down", error.message));
  }
}

function block(label, content, kind = "") {
  return h("div.message" + kind, h("div.label", label), content);
}

function conversation(episode, asWritten = false) {
  // A notice's example in a report comes as its preview alone.
  if (!episode.messages) return [block("prompt", h("pre", episode.prompt)), block("last reply", h("pre", episode.reply), ".sampled")];
  const isReply = (message, at) => message.role === "assistant" && at >= episode.prompt_messages;
  const turns = episode.turns?.length === episode.messages.filter(isReply).length ? episode.turns : [];
  let replies = 0;
  return episode.messages.map((message, at) => {
    if (!isReply(message, at)) return block(message.role, [h("pre", message.content), extrasOf(message)]);
    const turn = turns[replies++];
    const label = [`assistant · turn ${replies}`, turn && `reward ${number(turn.reward)}`, turn?.stop_reason === "length" && "cut off"];
    const content = asWritten ? h("pre", message.content) : partsOf(message);
    return block(label.filter(Boolean).join(" · "), [extrasOf(message, true), content, extrasOf(message)], ".sampled");
  });
}

function partsOf({ thinking: thought, words, calls }) {
  return [thought != null && thinking(thought), words.trim() !== "" && h("pre", words), calls.map(toolCall)];
}

/** What a chat API gives beside the content: the thinking, which goes before it, or else calls and any other keys. */
function extrasOf(message, before = false) {
  const { reasoning_content: thought, tool_calls: calls, pictures, ...others } = parsed(message.extra) ?? {};
  if (before) return thought ? thinking(asText(thought)) : null;
  const listed = [calls ?? []].flat().map((call) => toolCall(call?.function ?? call));
  return [picturesOf(pictures), listed, Object.keys(others).length > 0 && h("pre.faint", JSON.stringify(others))];
}

/** Only thumbnails that the run made itself, so that nothing is fetched. */
function picturesOf(urls) {
  const own = [urls].flat().filter((url) => typeof url === "string" && url.startsWith("data:image/webp;"));
  return own.length > 0 && h("div.pictures", own.map((src) => h("img", { src, alt: "a picture that the model saw" })));
}

function thinking(text) {
  return h("details.thinking", { open: true }, h("summary.label", "thinking"), h("pre", text));
}

function toolCall(call) {
  const given = call?.name ? (call.arguments ?? call.parameters ?? {}) : call;
  const values = typeof given === "string" ? (parsed(given) ?? given) : given;
  const lines = values?.constructor === Object ? Object.entries(values).map(([key, value]) => `${key}: ${asText(value)}`) : [asText(values)];
  return h("div.call", h("div.label", "tool call ", call?.name && h("b", asText(call.name))), h("pre", lines.join("\n")));
}

function asText(value) {
  return typeof value === "string" ? value : JSON.stringify(value);
}

function parsed(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}

function tokensOf(episode, by) {
  const { token_ids: ids, tokens, loss_mask: mask, logprobs, learner_logprobs: learners, versions, advantages } = episode;
  const gapAt = (at) => (learners?.[at] == null || logprobs[at] == null ? null : Math.abs(learners[at] - logprobs[at]));
  const valueAt = by === "gap" ? gapAt : (at) => (logprobs?.[at] == null ? null : -logprobs[at]);
  const known = ids.map((_, at) => valueAt(at)).filter((value) => value != null);
  const most = known.reduce((a, b) => Math.max(a, b), by === "gap" ? 1e-3 : 1); // so that rounding stays pale
  const readout = h("div.readout.pinned", "Point at a token for its numbers.");

  const token = (at, turn) => {
    const text = tokens ? tokens[at].replaceAll("\n", "↵\n") : `${ids[at]} `;
    const element = h("span.token" + (mask[at] ? ".loss" : at < turn.reply_start ? ".context" : ""), text);
    if (valueAt(at) != null) element.style.background = `rgba(224, 112, 27, ${(0.75 * valueAt(at)) / most})`;
    element.onpointerenter = () => {
      const figures = { logprob: logprobs?.[at], learner: learners?.[at], gap: gapAt(at), version: versions?.[at], advantage: advantages?.[at] };
      const listed = Object.entries(figures).filter(([, value]) => value != null).map(([name, value]) => `${name} ${number(value, 4)}`);
      fill(readout, [`id ${ids[at]}`, mask[at] ? "carries loss" : "no loss", ...listed].join(" · "));
    };
    return element;
  };
  /** The tokens from a place on, with a button for those beyond what a browser lays out quickly. */
  const from = (start) => {
    const end = Math.min(start + TOKENS_AT_ONCE, ids.length);
    const blocks = episode.turns.map((turn, index) => {
      const [first, last] = [Math.max(turn.start, start), Math.min(turn.end, end)];
      const after = turn.parent == null ? "" : ` · after ${counted(turn.kept, "token")} of turn ${turn.parent + 1}`;
      const elements = Array.from({ length: last - first }, (_, at) => token(first + at, turn));
      return first < last && block(`turn ${index + 1}${after}`, h("pre.tokens", elements));
    });
    const more = end < ids.length && button(`More (${counted(ids.length - end, "token")} left)`, () => more.replaceWith(from(end)));
    return h("div", blocks, more);
  };

  const darkest = by === "gap" ? `a gap of ${number(most)}` : `a logprob of ${number(-most)}`;
  const none = by === "gap" ? "The learner did not score this episode, so it has no gap." : "The sampler gave no logprobs.";
  const key = ["Underlined tokens carry loss, and grey ones were given. ", known.length ? `The darkest shade is ${darkest}.` : none];
  return [h("p.faint", key, !tokens && " This run kept ids, and not their text."), readout, from(0)];
}
