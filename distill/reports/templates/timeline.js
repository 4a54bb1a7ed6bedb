// Scores in the order of the log, so that a pause of the line leaves no gap. The axis is labeled with times.
const COLORS = { passed: "#2667b5", rejected: "#c9372c", fault: "#e0a400", drift: "#e6dcf7", text: "#5b6472" };
const MARGIN = { left: 48, right: 12, top: 10, bottom: 26 };
const MAX_CLICK_DISTANCE = 15;
const timeline = getElement("timeline"), scoredItems = items.filter(item => item.score !== null);
const inputFaults = {{ input_faults | tojson }};
let points = [];

function getScoreRange() {
  // A few very high scores would flatten the others, so they are drawn at the top edge.
  const scores = scoredItems.map(item => item.score).sort((a, b) => a - b), thresholds = scoredItems.map(item => item.threshold);
  const low = Math.min(0, scores[0], ...thresholds), maxThreshold = Math.max(...thresholds);
  const limit = Math.max(low + 4 * (maxThreshold - low), scores[Math.floor(0.75 * (scores.length - 1))]);
  return [low, Math.max(maxThreshold, Math.min(scores.at(-1), limit), low + 1e-3)];
}

function drawTimeline() {
  const { clientWidth: width, clientHeight: height } = timeline;
  Object.assign(timeline, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  const context = timeline.getContext("2d"), [low, high] = getScoreRange();
  const plotHeight = height - MARGIN.top - MARGIN.bottom, step = (width - MARGIN.left - MARGIN.right) / scoredItems.length;
  const getY = score => MARGIN.top + plotHeight * (1 - (Math.min(score, high) - low) / (high - low));
  points = scoredItems.map((item, index) => [MARGIN.left + (index + 0.5) * step, getY(item.score)]);
  context.scale(devicePixelRatio, devicePixelRatio);

  context.fillStyle = COLORS.drift;
  let isDrifting = false; // only passed images get the warning
  scoredItems.forEach((item, index) => {
    if (item.verdict === "good") isDrifting = item.warning_types.includes("drift");
    if (isDrifting) context.fillRect(Math.floor(points[index][0] - step / 2), MARGIN.top, Math.ceil(step) + 1, plotHeight);
  });
  scoredItems.forEach((item, index) => {
    context.fillStyle = COLORS[item.warning_types.some(type => inputFaults.includes(type)) ? "fault" : item.outcome];
    context.beginPath();
    context.arc(...points[index], scoredItems.length > 1000 ? 1.5 : 3, 0, 2 * Math.PI);
    context.fill();
  });
  context.fillStyle = "black";
  scoredItems.forEach((item, index) => context.fillRect(points[index][0] - step / 2, getY(item.threshold), Math.max(step, 1), 1));

  Object.assign(context, { fillStyle: COLORS.text, font: "12px system-ui, sans-serif", textBaseline: "middle" });
  const isClipped = scoredItems.some(item => item.score > high);
  for (const fraction of [0, 0.25, 0.5, 0.75, 1]) {
    const score = low + fraction * (high - low), index = Math.round(fraction * (scoredItems.length - 1));
    context.textAlign = "right";
    context.fillText(`${fraction === 1 && isClipped ? "≥" : ""}${Number(score.toPrecision(3))}`, MARGIN.left - 6, getY(score));
    if (width < 800 && fraction % 1) continue;
    context.textAlign = fraction === 0 ? "left" : fraction === 1 ? "right" : "center";
    context.fillText(formatTime(scoredItems[index].time), MARGIN.left + fraction * step * scoredItems.length, height - 10);
  }
}

function openNearestPoint({ offsetX, offsetY }) {
  const distances = points.map(([x, y]) => Math.hypot(x - offsetX, y - offsetY)), minDistance = Math.min(...distances);
  if (minDistance <= MAX_CLICK_DISTANCE) openViewer(scoredItems, distances.indexOf(minDistance));
}

if (scoredItems.length) {
  drawTimeline();
  window.onresize = drawTimeline;
  timeline.onclick = openNearestPoint;
}
