package servekit.front.pools;

import java.util.Locale;

/** An error that the front answers in place of a worker. */
public final class Refusal extends RuntimeException {
    /** Each has its status, its `type` in the reply, and the seconds for Retry-After or 0. */
    public enum Reason {
        BAD_REQUEST(400, "BadRequest", 0),
        BAD_TOKEN(400, "InvalidKeyException", 0),
        FORBIDDEN(403, "Forbidden", 0),
        NOT_FOUND(404, "ModelNotFoundException", 0),
        VERSION_NOT_FOUND(404, "ModelVersionNotFoundException", 0),
        TOO_LARGE(413, "TooLarge", 0),
        QUARANTINED(422, "Quarantined", 0),
        DISCONNECTED(499, "Disconnected", 0),
        CRASH(500, "WorkerCrashed", 0),
        QUEUE_FULL(503, "ServiceUnavailableException", 1),
        UPLOADS_FULL(503, "ServiceUnavailableException", 1),
        MEMORY_FULL(503, "ServiceUnavailableException", 5),
        NO_WORKERS(503, "ServiceUnavailableException", 5),
        UNAVAILABLE(503, "ModelUnavailable", 5),
        DEADLINE(504, "DeadlineExceeded", 0),
        TIMEOUT(504, "WorkerTimeout", 0);

        public final int status;
        public final String type;
        public final int retryAfter;

        Reason(int status, String type, int retryAfter) {
            this.status = status;
            this.type = type;
            this.retryAfter = retryAfter;
        }

        public String label() {
            return name().toLowerCase(Locale.ROOT);
        }

        public Refusal because(String format, Object... arguments) {
            return new Refusal(this, String.format(Locale.ROOT, format, arguments));
        }
    }

    public final Reason reason;

    private Refusal(Reason reason, String message) {
        super(message, null, false, false);
        this.reason = reason;
    }
}
