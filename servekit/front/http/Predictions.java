package servekit.front.http;

import io.netty.handler.codec.http.HttpHeaders;
import io.netty.handler.codec.http.QueryStringDecoder;
import java.util.List;
import java.util.Map;
import org.pytorch.serve.job.RestJob;
import org.pytorch.serve.util.NettyUtils;
import org.pytorch.serve.util.messages.InputParameter;
import org.pytorch.serve.util.messages.RequestInput;
import org.pytorch.serve.util.messages.WorkerCommands;
import servekit.front.metrics.StockMetrics;
import servekit.front.pools.Pool;
import servekit.front.pools.Refusal.Reason;
import servekit.front.torchserve.Registry;
import servekit.front.workers.ModelVersion;

/** Turns a request on a prediction route into a call in its model's queue. */
final class Predictions {
    private static final String DEADLINE = "X-Deadline-Ms";

    private final Registry registry;

    Predictions(Registry registry) {
        this.registry = registry;
    }

    /** Returns false if the model is one that TorchServe runs itself. */
    boolean submit(Exchange exchange, Target target, QueryStringDecoder uri, byte[] body) {
        String name = target.name() == null ? nameInForm(exchange, body) : target.name();
        ModelVersion version = registry.find(name, target.version());
        if (version == null) {
            throw Pool.noWorkers(name);
        }
        exchange.belongsTo(version.pool);
        if (!version.isManaged) {
            return false;
        }
        RequestInput input = input(exchange, target, uri.parameters(), version.isOurs);
        Forms.parts(exchange.request, body).forEach(input::addParameter);
        input.setClientExpireTS(version.model.getClientTimeoutInMills());
        var job = new RestJob(exchange.context, name, target.version(), WorkerCommands.PREDICT, input);
        HttpCall call = new HttpCall(job, deadline(exchange), exchange);
        StockMetrics.countRequest(name, target.version());
        registry.workers.thread.execute(() -> version.pool.admit(call));
        return true;
    }

    private static RequestInput input(
            Exchange exchange, Target target, Map<String, List<String>> query, boolean isOurs) {
        RequestInput input = new RequestInput(NettyUtils.getRequestId(exchange.context.channel()));
        HttpHeaders headers = exchange.request.headers();
        query.forEach((key, values) -> {
            values.forEach(value -> input.addParameter(new InputParameter(key, value)));
            if (isOurs) {
                // The runtime in a stored archive may read a v2 request's options from headers alone.
                String header = "x-" + key.replace('_', '-');
                headers.remove(header);
                input.updateHeaders(header, values.get(values.size() - 1));
            }
        });
        headers.forEach(header -> input.updateHeaders(header.getKey(), header.getValue()));
        if (target.explain() != null) {
            input.updateHeaders("explain", target.explain());
        }
        if (target.urlPath() != null) {
            input.updateHeaders("url_path", target.urlPath());
        }
        return input;
    }

    private static String nameInForm(Exchange exchange, byte[] body) {
        RequestInput form = new RequestInput("");
        form.setParameters(Forms.parts(exchange.request, body));
        String name = form.getStringParameter("model_name");
        if (name == null) {
            throw Reason.BAD_REQUEST.because("Parameter model_name is required.");
        }
        return name;
    }

    private static double deadline(Exchange exchange) {
        String milliseconds = exchange.request.headers().get(DEADLINE);
        if (milliseconds == null) {
            return Double.POSITIVE_INFINITY;
        }
        if (!milliseconds.matches("\\d+(\\.\\d+)?")) {
            throw Reason.BAD_REQUEST.because(
                    "%s can't be '%s'. Give the milliseconds that you will wait, such as 500.",
                    DEADLINE, milliseconds);
        }
        return exchange.received + Double.parseDouble(milliseconds) / 1000;
    }
}
