// A box that sends one request, so that a first visit has something to watch.

const CHAT_TOKENS = 256;

/** Yields the JSON of each server-sent event. */
async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done;) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    yield* lines.filter((line) => line.startsWith("data: {")).map((line) => JSON.parse(line.slice(6)));
  }
}

/** `target` gives the model's name, and whether it has a chat template. */
function chatSection(target) {
  const input = h("input", { "aria-label": "Message", placeholder: "Ask something", autocomplete: "off", required: "" });
  const answer = h("p", { id: "answer", "aria-live": "polite" });
  let current;
  const send = async (event) => {
    event.preventDefault();
    current?.abort();
    const { signal } = (current = new AbortController());
    const { model, can_chat: canChat } = target();
    const asked = canChat ? { messages: [{ role: "user", content: input.value }] } : { prompt: input.value };
    const [thought, said] = [h("span", { class: "soft" }), h("span")];
    answer.replaceChildren(thought, said);
    try {
      const response = await fetch(canChat ? "v1/chat/completions" : "v1/completions", {
        method: "POST",
        headers: authorised(),
        body: JSON.stringify({ model, stream: true, max_tokens: CHAT_TOKENS, ...asked }),
        signal,
      });
      if (!response.ok) throw new Error((await response.json()).error.message);
      for await (const { choices: [choice] = [], error } of eventsOf(response)) {
        if (error) throw new Error(error.message);
        thought.append(choice?.delta?.reasoning_content ?? "");
        said.append(choice?.delta?.content ?? choice?.text ?? "");
      }
    } catch (error) {
      if (!signal.aborted) answer.append(h("p", { class: "warning" }, error.message));
    }
  };
  return section("chat", "Try it", `One turn, of up to ${CHAT_TOKENS} tokens`,
    h("form", { onsubmit: send }, input, h("button", {}, "Send")), answer);
}
