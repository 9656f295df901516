import ai.onnxruntime.*;
import java.lang.management.*;
import java.util.*;

/** java Inference MODEL: MiniLM in slices. It speaks the protocol in loop.c. */
public class Inference {
    static final OrtEnvironment env = OrtEnvironment.getEnvironment();

    static OnnxTensor tokens(long token) throws OrtException {
        long[][] row = new long[1][32];
        Arrays.fill(row[0], token);
        return OnnxTensor.createTensor(env, row);
    }

    static void infer(OrtSession session) throws OrtException {
        try (var ids = tokens(2000); var mask = tokens(1); var types = tokens(0);
             var result = session.run(Map.of("input_ids", ids, "attention_mask", mask, "token_type_ids", types))) {
            ((OnnxTensor) result.get(0)).getFloatBuffer();
        }
    }

    public static void main(String[] args) throws OrtException {
        ThreadMXBean clock = ManagementFactory.getThreadMXBean();
        try (var options = new OrtSession.SessionOptions()) {
            options.setIntraOpNumThreads(1);
            try (var session = env.createSession(args[0], options)) {
                System.out.println("ready " + ProcessHandle.current().pid());
                for (Scanner input = new Scanner(System.in); input.hasNextInt();) {
                    int count = input.nextInt();
                    long start = clock.getCurrentThreadCpuTime();
                    for (int i = 0; i < count; i++) infer(session);
                    System.out.println("cpu " + (clock.getCurrentThreadCpuTime() - start) / count);
                }
            }
        }
    }
}
