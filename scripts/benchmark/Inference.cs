// dotnet Inference.dll MODEL: MiniLM in slices. It speaks the protocol in loop.c.
using System;
using System.Linq;
using System.Runtime.InteropServices;
using Microsoft.ML.OnnxRuntime;
using Microsoft.ML.OnnxRuntime.Tensors;

static class Inference {
    const int ThreadCpuClock = 3;

    [DllImport("libc")]
    static extern int clock_gettime(int clock, long[] time);

    static long Nanoseconds() {
        var time = new long[2];
        clock_gettime(ThreadCpuClock, time);
        return time[0] * 1_000_000_000 + time[1];
    }

    static NamedOnnxValue Tokens(string name, long token) =>
        NamedOnnxValue.CreateFromTensor(name, new DenseTensor<long>(Enumerable.Repeat(token, 32).ToArray(), new[] { 1, 32 }));

    static void Infer(InferenceSession session) {
        using var result = session.Run(new[] { Tokens("input_ids", 2000), Tokens("attention_mask", 1), Tokens("token_type_ids", 0) });
        result[0].AsTensor<float>();
    }

    static void Main(string[] args) {
        using var options = new SessionOptions { IntraOpNumThreads = 1 };
        using var session = new InferenceSession(args[0], options);
        Console.WriteLine($"ready {Environment.ProcessId}");
        while (int.TryParse(Console.ReadLine(), out int count)) {
            long start = Nanoseconds();
            for (int i = 0; i < count; i++) Infer(session);
            Console.WriteLine($"cpu {(Nanoseconds() - start) / count}");
        }
    }
}
