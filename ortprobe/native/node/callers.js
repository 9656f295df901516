// addon.c runs this once on each thread that loads an addon which uses ORT. Its value is a function that gives the
// user's frames, in the form that ortprobe/ledger/python_frames.py writes too.
//
// onnxruntime-node enters its addon from setImmediate or nextTick, when the user's frames have left the stack. So its
// public methods are wrapped, to carry those frames along in an AsyncLocalStorage.
(() => {
  "use strict";
  const USER_FRAMES = 6;
  const PACKAGES = /\/onnxruntime-(node|common)[^/]*\/(package\/)?(dist|lib)\//;
  const builtin = (name) => process.getBuiltinModule?.(name) ?? process.mainModule?.require(name);
  const storage = builtin("async_hooks") && new (builtin("async_hooks").AsyncLocalStorage)();

  function callSites() {
    const { prepareStackTrace, stackTraceLimit } = Error;
    try {
      Error.prepareStackTrace = (_, sites) => sites;
      Error.stackTraceLimit = 3 * USER_FRAMES;
      return new Error().stack;
    } finally {
      Object.assign(Error, { prepareStackTrace, stackTraceLimit });
    }
  }

  function userFrames() {
    const frames = [];
    for (const site of callSites()) {
      let file = site.getFileName() ?? "";
      if (file.startsWith("file://")) file = decodeURIComponent(new URL(file).pathname);
      if (!file.startsWith("/") || !site.getLineNumber() || (!frames.length && PACKAGES.test(file))) continue;
      frames.push(`${site.getLineNumber()}\x1f${site.getFunctionName() || "<anonymous>"}\x1f${file}\x1e`);
    }
    return frames.slice(0, USER_FRAMES).join("");
  }

  function carryFrames(owner, name) {
    if (typeof owner?.[name] !== "function") return;
    const apply = (method, self, parameters) => {
      let frames;
      try {
        frames = userFrames();
      } catch {} // Error is frozen
      return storage.run(frames, () => Reflect.apply(method, self, parameters));
    };
    Reflect.set(owner, name, new Proxy(owner[name], { apply }));
  }

  const seen = new Set();
  for (const [file, { exports }] of Object.entries((storage && builtin("module")._cache) ?? {})) {
    if (!PACKAGES.test(file)) continue;
    for (const exported of [exports?.InferenceSession, exports?.LoraAdapter]) {
      if (!exported?.create || seen.has(exported)) continue;
      seen.add(exported);
      carryFrames(exported, "create");
      carryFrames(exported.prototype, "run");
    }
  }

  // In a bundle nothing was wrapped, but V8 still knows the functions that await this one.
  return () => storage?.getStore() || userFrames();
})();
