package servekit.front.http;

import io.netty.handler.codec.http.FullHttpResponse;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.util.Map;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.ScheduledExecutorService;
import java.util.concurrent.TimeUnit;
import servekit.front.pools.Refusal.Reason;
import servekit.front.supervisor.Reports;
import servekit.front.torchserve.Registry;
import servekit.front.workers.FleetThread;
import servekit.front.workers.Python;

/**
 * Has the process in api/ answer the descriptive routes, such as /ui and a model's metadata.
 * That process starts with the first such request, and gives its memory back when they stop.
 */
final class Documents {
    private static final int ANSWER_SECONDS = 30;
    private static final int IDLE_SECONDS = 60;

    private static final class Document {
        int status;
        String body;
        Map<String, String> headers;
    }

    private final Registry registry;
    private final Reports reports;
    private final ScheduledExecutorService thread =
            Executors.newSingleThreadScheduledExecutor(task -> FleetThread.daemon("documents", task));
    // Only that thread touches these.
    private Process process;
    private Future<?> idleEnd;

    Documents(Registry registry) {
        this.registry = registry;
        reports = new Reports(registry);
    }

    void answer(Exchange exchange, String method, String path) {
        thread.execute(() -> {
            if (idleEnd != null) {
                idleEnd.cancel(false);
            }
            try {
                if (exchange.context.channel().isActive()) {
                    Replies.send(exchange, ask(method, path));
                }
            } catch (IOException | RuntimeException error) {
                endProcess();
                Replies.refuse(exchange, Reason.UNAVAILABLE.because(
                        "The server could not describe its models. Retry, and see `servekit logs`."));
            }
            idleEnd = thread.schedule(this::endProcess, IDLE_SECONDS, TimeUnit.SECONDS);
        });
    }

    private FullHttpResponse ask(String method, String path) throws IOException {
        if (process == null || !process.isAlive()) {
            process = Python.helper("api").start();
        }
        FleetThread fleet = registry.workers.thread;
        var models = fleet.ask(() -> registry.versions().stream().map(reports::status).toList());
        Future<?> hung = fleet.runIn(ANSWER_SECONDS, process.toHandle()::destroyForcibly);
        var output = process.outputWriter(StandardCharsets.UTF_8);
        output.write(Python.JSON.toJson(Map.of("method", method, "path", path, "models", models)));
        output.newLine();
        output.flush();
        String line = process.inputReader(StandardCharsets.UTF_8).readLine();
        hung.cancel(false);
        if (line == null) {
            throw new IOException("the process has ended");
        }
        Document document = Python.JSON.fromJson(line, Document.class);
        var reply = Replies.of(document.status, document.body.getBytes(StandardCharsets.UTF_8));
        document.headers.forEach(reply.headers()::set);
        return reply;
    }

    private void endProcess() {
        if (process != null) {
            process.destroyForcibly();
            process = null;
        }
    }
}
