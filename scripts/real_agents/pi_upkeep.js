// An extension that has pi make every kind of request that is not a reply: it waits until pi has warmed its cache,
// and its command /upkeep leaves the last branch with a summary and then compacts the conversation.
export default function (pi) {
  let warmings = 0;
  pi.on("cache_warming_decision", () => ({ action: warmings++ < 2 ? "warm" : "stop" }));
  pi.on("tool_call", async () => {
    while (warmings <= 2) await new Promise((done) => setTimeout(done, 100));
  });
  pi.registerCommand("upkeep", {
    handler: async (_, context) => {
      const results = context.sessionManager.getBranch().filter((entry) => entry.message?.role === "toolResult");
      await context.navigateTree(results.at(-2).id, { summarize: true });
      await new Promise((onComplete, onError) => context.compact({ onComplete, onError }));
    },
  });
}
