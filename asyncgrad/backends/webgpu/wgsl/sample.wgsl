// One workgroup picks the token for one row of logits. The renderer provides THREADS, CHUNKS, hash() and
// logits(row, chunk), which gives four at a time, and -3e38 past the end.

var<workgroup> exchange: array<vec4f, THREADS>;

struct Settings { temperature: f32, top_p: f32, top_k: u32, key: u32 }

// Either sums, or the entry with the highest x. Among equals, the lowest y wins, as it does for argmax.
fn merge(a: vec4f, b: vec4f, summing: bool) -> vec4f {
  return select(select(a, b, b.x > a.x || (b.x == a.x && b.y < a.y)), a + b, summing);
}

fn across(own: vec4f, thread: u32, summing: bool) -> vec4f {
  workgroupBarrier();
  exchange[thread] = own;
  for (var count = THREADS; count > 1u; count = max(count / 8u, 1u)) {
    workgroupBarrier();
    let stride = max(count / 8u, 1u);
    if (thread < stride) {
      var merged = exchange[thread];
      for (var other = 1u; other < count / stride; other++) {
        merged = merge(merged, exchange[thread + other * stride], summing);
      }
      exchange[thread] = merged;
    }
  }
  workgroupBarrier();
  return exchange[0];
}

fn gumbel(key: u32, token: u32) -> f32 {
  let uniform = (f32(hash(key + hash(token)) >> 9u) + 0.5) / 8388608.0;
  // WGSL's log is too coarse near 1, which is where the winners are.
  let gap = 1.0 - uniform;
  return -log(select(-log(uniform), gap * (1.0 + gap * (0.5 + gap * (0.33333333 + gap * 0.25))), gap < 0.03));
}

// Among the logits above `floor`, the best after adding `noise` times Gumbel noise: (score, token, logit).
fn best(row: u32, thread: u32, floor: f32, noise: f32, key: u32) -> vec4f {
  var own = vec4f(-3.4e38, 0.0, 0.0, 0.0);
  for (var first = thread; first < CHUNKS; first += 4u * THREADS) {
    let chunks = min(first + vec4u(0, 1, 2, 3) * THREADS, vec4(CHUNKS - 1u));
    let loaded = mat4x4f(logits(row, chunks.x), logits(row, chunks.y), logits(row, chunks.z), logits(row, chunks.w));
    for (var place = 0u; place < 16u; place++) {
      let logit = loaded[place / 4u][place % 4u];
      // The noise is below 17, so most logits cannot win whatever they draw.
      if (logit > floor && logit + 17.0 * noise >= own.x) {
        let token = chunks[place / 4u] * 4u + place % 4u;
        var score = logit;
        if (noise > 0.0) { score += noise * gumbel(key, token); }
        if (score > own.x) { own = vec4(score, f32(token), logit, 0.0); }
      }
    }
  }
  return across(own, thread, false);
}

// For each floor, how many logits are above it, or else their summed weights.
fn above(row: u32, thread: u32, floors: vec4f, weighted: bool, peak: f32, temperature: f32) -> vec4f {
  var own = vec4f();
  for (var chunk = thread; chunk < CHUNKS; chunk += THREADS) {
    let values = logits(row, chunk);
    let weights = select(vec4f(1.0), exp((values - peak) / temperature), weighted);
    for (var lane = 0u; lane < 4u; lane++) { own += select(vec4f(), vec4(weights[lane]), vec4(values[lane]) > floors); }
  }
  return across(own, thread, true);
}

// A floor that the `top_k` best logits are above, with their equals. Each round cuts its range in five.
fn top_k_floor(row: u32, thread: u32, top_k: f32, peak: f32) -> f32 {
  var low = -1e38;
  var high = peak;
  var floors = peak - vec4f(32.0, 16.0, 8.0, 4.0);
  for (var round = 0u; round < 128u; round++) {
    let counts = above(row, thread, floors, false, peak, 1.0);
    let before = vec2(low, high);
    for (var lane = 0u; lane < 4u; lane++) {
      if (counts[lane] == top_k) { return floors[lane]; }
      if (counts[lane] > top_k) { low = max(low, floors[lane]); } else { high = min(high, floors[lane]); }
    }
    if (round > 0u && all(before == vec2(low, high))) { break; }
    floors = low + (high - low) * vec4f(0.2, 0.4, 0.6, 0.8);
  }
  return low;
}

fn pick(row: u32, thread: u32, settings: Settings) -> i32 {
  let temperature = settings.temperature;
  var floor = -1e38;
  var peak = 0.0;
  if (temperature > 0.0 && (settings.top_k > 0u || settings.top_p < 1.0)) {
    peak = best(row, thread, floor, 0.0, 0u).z;
    if (settings.top_k > 0u && settings.top_k < CHUNKS * 4u) { floor = top_k_floor(row, thread, f32(settings.top_k), peak); }
  }
  // Draw, and while the draw lies outside the nucleus, draw again among the tokens likelier than it.
  var drawn = best(row, thread, floor, temperature, settings.key);
  while (temperature > 0.0 && settings.top_p < 1.0 && drawn.z < peak) {
    let mass = above(row, thread, vec4(drawn.z, floor, floor, floor), true, peak, temperature);
    if (mass.x < settings.top_p * mass.y) { break; }
    drawn = best(row, thread, drawn.z, temperature, settings.key);
  }
  return i32(drawn.y);
}
