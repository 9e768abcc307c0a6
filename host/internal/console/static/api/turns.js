// A browser gives all its tabs six connections to a host. So a tab streams on two at most, and on none while it
// is hidden. If more runs are open than that, they take turns, which costs little as a stream resumes where it was.

const most = 2;
const shortestTurn = 700;
const longestStart = 5000;

/** @type {Map<AbortController, number>} When each holder's turn may be ended. */
const holders = new Map();
/** @type {(() => void)[]} */
const waiting = [];
let timer = 0;

function schedule() {
  clearTimeout(timer);
  if (document.hidden) return holders.forEach((_, holder) => holder.abort());
  while (holders.size < most && waiting.length > 0) waiting.shift()?.();
  const [first] = [...holders].sort(([, a], [, b]) => a - b);
  if (first && waiting.length > 0) timer = setTimeout(() => first[0].abort(), first[1] - performance.now());
}

document.addEventListener("visibilitychange", schedule);

/**
 * Waits for a turn, and calls stream with a signal that ends with it. The turn is timed from the call of
 * `begun`, or a stream that is slow to start would never get anywhere.
 * @template T
 * @param {(turn: AbortSignal, begun: () => void) => Promise<T>} stream
 */
export async function inTurn(stream) {
  const turn = new AbortController();
  await new Promise((resolve) => {
    waiting.push(() => resolve(holders.set(turn, performance.now() + longestStart)));
    schedule();
  });
  try {
    return await stream(turn.signal, () => {
      holders.set(turn, performance.now() + shortestTurn);
      schedule();
    });
  } finally {
    holders.delete(turn);
    schedule();
  }
}
