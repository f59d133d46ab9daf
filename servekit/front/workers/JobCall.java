package servekit.front.workers;

import java.nio.charset.StandardCharsets;
import java.util.HashMap;
import java.util.UUID;
import java.util.concurrent.Executor;
import java.util.zip.CRC32C;
import org.pytorch.serve.job.GRPCJob;
import org.pytorch.serve.job.Job;
import org.pytorch.serve.job.RestJob;
import org.pytorch.serve.util.messages.InputParameter;
import org.pytorch.serve.util.messages.Predictions;
import org.pytorch.serve.util.messages.RequestInput;
import org.pytorch.serve.util.messages.WorkerCommands;
import org.slf4j.LoggerFactory;
import servekit.front.pools.Call;
import servekit.front.pools.Clock;
import servekit.front.pools.Refusal;

/** A call in the form that TorchServe's workers take. Making one reads its whole body. */
public class JobCall extends Call {
    final Job job;

    private final Executor sender;

    /** `sender` runs the job's own code for a refusal. */
    public JobCall(Job job, double deadline, Executor sender) {
        super(Clock.SYSTEM.now(), Math.min(deadline, expiry(job)), size(job), checksum(job));
        this.job = job;
        this.sender = sender;
    }

    /** Sends a reply through TorchServe's code, which throws if a gRPC client has left. */
    static void reply(Executor executor, Runnable sending) {
        executor.execute(() -> {
            try {
                sending.run();
            } catch (RuntimeException error) {
                LoggerFactory.getLogger(JobCall.class).warn("A reply was not sent: {}", "" + error);
            }
        });
    }

    @Override
    protected boolean isForAnyVersion() {
        String version = job.getModelVersion();
        return job.getCmd() == WorkerCommands.PREDICT && (version == null || version.isEmpty());
    }

    @Override
    protected void send(Refusal refusal) {
        reply(sender, () -> fail(refusal.reason.status, refusal.getMessage()));
    }

    @Override
    protected Call copy() {
        RequestInput own = job.getPayload();
        RequestInput input = new RequestInput(UUID.randomUUID().toString());
        input.setHeaders(new HashMap<>(own.getHeaders()));
        input.setParameters(own.getParameters());
        return new JobCall(new RestJob(null, job.getModelName(), null, job.getCmd(), input), Double.POSITIVE_INFINITY, sender);
    }

    /** Passes a worker's reply on. TorchServe would give a gRPC client OK for any status. */
    void answer(Predictions reply) {
        int status = reply.getStatusCode();
        if (job instanceof GRPCJob) {
            if (status >= 400) {
                fail(status, new String(reply.getResp(), StandardCharsets.UTF_8));
                return;
            }
            // TorchServe ends a stream only on this header, and fails if there is none.
            reply.getHeaders().putIfAbsent(RequestInput.TS_STREAM_NEXT, "false");
        }
        job.response(
                reply.getResp(), reply.getContentType(), status, reply.getReasonPhrase(), reply.getHeaders());
    }

    void fail(int status, String message) {
        boolean hasNoGrpcStatus = job instanceof GRPCJob && (status == 415 || status == 422);
        job.sendError(hasNoGrpcStatus ? 400 : status, message);
    }

    /** The end of the model's clientTimeoutInMills. */
    private static double expiry(Job job) {
        long milliseconds = job.getPayload().getClientExpireTS() - System.currentTimeMillis();
        return Clock.SYSTEM.now() + milliseconds / 1000.0;
    }

    private static long size(Job job) {
        return job.getPayload().getParameters().stream().mapToLong(p -> p.getValue().length).sum();
    }

    /** The size and the CRC of the parts, which a form's random boundary does not change. */
    private static long checksum(Job job) {
        CRC32C crc = new CRC32C();
        for (InputParameter part : job.getPayload().getParameters()) {
            crc.update(part.getName().getBytes(StandardCharsets.UTF_8));
            crc.update(part.getValue());
        }
        return size(job) << Integer.SIZE | crc.getValue();
    }
}
