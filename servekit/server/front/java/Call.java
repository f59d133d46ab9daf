package servekit;

import java.nio.charset.StandardCharsets;
import java.security.MessageDigest;
import java.security.NoSuchAlgorithmException;
import java.util.HexFormat;
import org.pytorch.serve.job.Job;
import org.pytorch.serve.util.messages.InputParameter;
import servekit.Refusal.Reason;

/** A request for a model, from its place in the queue to its reply. */
final class Call {
    final Job job;
    final double arrived = Clock.now();
    boolean isRerun; // a worker died with it, so it now runs alone
    boolean isStreaming; // part of its reply has gone out
    Canary.Trial trial; // null unless a canary is waiting for its outcome

    private final Exchange exchange; // null for gRPC, a workflow or the management API
    private final double deadline;
    private String digest;

    Call(Job job, Exchange exchange, double deadline) {
        this.job = job;
        this.exchange = exchange;
        this.deadline = deadline;
    }

    /** Returns why nobody wants the answer any more, or null if somebody does. */
    Refusal abandonment() {
        if (exchange != null && !exchange.context.channel().isActive()) {
            return Reason.DISCONNECTED.because("The client closed the connection.");
        }
        boolean isExpired = System.currentTimeMillis() > job.getPayload().getClientExpireTS();
        if (isExpired || Clock.now() > deadline) {
            return Reason.DEADLINE.because(
                    "The request's deadline passed before a worker was free, so it was not run.");
        }
        return null;
    }

    void moveTo(Pool pool) {
        if (exchange != null) {
            exchange.context.executor().execute(() -> exchange.moveTo(pool));
        }
    }

    void noteOutcome(boolean hasFailed, double secondsInWorker) {
        if (trial != null) {
            trial.count(hasFailed, secondsInWorker);
            trial = null;
        }
    }

    void refuse(Refusal refusal) {
        noteOutcome(refusal.reason != Reason.DISCONNECTED, 0);
        if (exchange == null) {
            Fleet.guarded(() -> job.sendError(refusal.reason.status, refusal.getMessage()));
        } else if (isStreaming) {
            exchange.context.close(); // the status has gone out, so only this shows the failure
        } else if (exchange.context.channel().isActive()) {
            refusal.send(exchange.context, exchange.request.uri());
        }
    }

    /** A digest of the parts, which a form's random boundary does not change. */
    String digest() {
        if (digest == null) {
            MessageDigest sha = sha256();
            for (InputParameter part : job.getPayload().getParameters()) {
                String label = part.getName() + "=" + part.getValue().length + ":";
                sha.update(label.getBytes(StandardCharsets.UTF_8));
                sha.update(part.getValue());
            }
            digest = HexFormat.of().formatHex(sha.digest());
        }
        return digest;
    }

    long size() {
        var parts = job.getPayload().getParameters();
        return parts.stream().mapToLong(part -> part.getValue().length).sum();
    }

    private static MessageDigest sha256() {
        try {
            return MessageDigest.getInstance("SHA-256");
        } catch (NoSuchAlgorithmException impossible) {
            throw new AssertionError(impossible);
        }
    }
}
