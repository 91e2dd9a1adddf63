// Rates and quantiles, from two readings of the endpoint's Prometheus counters.

const SAMPLE = /^branchwise_(\w+)\{(.*)\} (\S+)$/gm;
const LABEL = /(\w+)="((?:[^"\\]|\\.)*)"/g;

export function reading(text) {
  const totals = { time: Date.now(), requests: 0, failed: 0, confidence_sum: 0, confidence_count: 0, buckets: new Map() };
  for (const [, name, labelText, valueText] of text.matchAll(SAMPLE)) {
    const labels = Object.fromEntries([...labelText.matchAll(LABEL)].map(([, key, value]) => [key, value]));
    const value = Number(valueText);
    if (name === "requests_total") {
      totals.requests += value;
      if (labels.status !== "200") totals.failed += value;
    } else if (name === "confidence_sum" || name === "confidence_count") {
      totals[name] += value;
    } else if (name === "latency_seconds_bucket" && labels.phase === "total") {
      const bound = labels.le === "+Inf" ? Infinity : Number(labels.le);
      totals.buckets.set(bound, (totals.buckets.get(bound) ?? 0) + value);
    }
  }
  return totals;
}

// As Prometheus estimates it: in a straight line within the bucket that holds it.
function quantileMs(share, before, now) {
  const counts = [...now.buckets].map(([bound, count]) => [bound, count - (before.buckets.get(bound) ?? 0)]);
  counts.sort((one, other) => one[0] - other[0]);
  const rank = share * (counts.at(-1)?.[1] ?? 0);
  if (rank <= 0) return null;
  const place = counts.findIndex(([, count]) => count >= rank);
  const [lowBound, lowCount] = counts[place - 1] ?? [0, 0];
  const [bound, count] = counts[place];
  if (bound === Infinity) return 1000 * lowBound;
  return 1000 * (lowBound + ((bound - lowBound) * (rank - lowCount)) / (count - lowCount));
}

// Returns nothing if a counter fell, which happens only when the endpoint has restarted.
export function between(before, now) {
  const gain = (name) => now[name] - before[name];
  if (gain("requests") < 0) return undefined;
  const seconds = (now.time - before.time) / 1000;
  return {
    requests: gain("requests") / seconds,
    failed: gain("failed") / seconds,
    median: quantileMs(0.5, before, now),
    slowest: quantileMs(0.95, before, now),
    confidence: gain("confidence_count") ? gain("confidence_sum") / gain("confidence_count") : null,
  };
}
