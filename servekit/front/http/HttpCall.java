package servekit.front.http;

import org.pytorch.serve.job.Job;
import servekit.front.pools.Pool;
import servekit.front.pools.Refusal;
import servekit.front.workers.JobCall;

/** A call that came by one of the front's own routes. */
final class HttpCall extends JobCall {
    private final Exchange exchange;

    HttpCall(Job job, double deadline, Exchange exchange) {
        super(job, deadline, exchange.context.executor());
        this.exchange = exchange;
    }

    @Override
    protected boolean isDisconnected() {
        return !exchange.context.channel().isActive();
    }

    @Override
    protected void movedTo(Pool pool) {
        exchange.context.executor().execute(() -> exchange.moveTo(pool));
    }

    @Override
    protected void send(Refusal refusal) {
        if (isStreaming) {
            exchange.context.close(); // the status has gone out, so only this shows the failure
        } else if (!isDisconnected()) {
            Replies.refuse(exchange, refusal);
        }
    }
}
