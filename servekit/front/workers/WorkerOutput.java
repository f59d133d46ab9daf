package servekit.front.workers;

import java.io.BufferedReader;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.channels.ServerSocketChannel;
import java.util.regex.Pattern;
import org.pytorch.serve.util.ConfigManager;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;
import servekit.front.metrics.StockMetrics;

/**
 * A thread that logs what a worker prints. A handler may print anything, so once the worker
 * listens, no line here controls it.
 */
final class WorkerOutput extends Thread {
    private static final Logger LOG = LoggerFactory.getLogger(ConfigManager.MODEL_LOGGER);
    private static final String METRIC = "[METRICS]";
    // TorchServe's worker raises this after it has printed the real error.
    private static final Pattern AFTERMATH = Pattern.compile("RuntimeError: 50\\d - .*");

    private final ServerSocketChannel listener;
    private final Runnable onListening;
    private volatile String exception;
    private boolean isInTraceback;
    private boolean isListening;

    WorkerOutput(String worker, ServerSocketChannel listener, Runnable onListening) {
        super(worker + "-stdout"); // logs.py finds a worker's lines by this
        this.listener = listener;
        this.onListening = onListening;
        setDaemon(true);
    }

    /** The last line of the latest traceback, or null. */
    String exception() {
        return exception;
    }

    @Override
    public void run() {
        try (BufferedReader lines = WorkerProcess.linesOf(listener.accept())) {
            lines.lines().forEach(this::read);
        } catch (IOException | UncheckedIOException ended) {
            // The fork server reports how the worker ended.
        }
    }

    private void read(String line) {
        if (line.startsWith(METRIC)) {
            exception = null; // the worker has survived it
            StockMetrics.recordFromWorker(line.substring(METRIC.length()));
        } else if (!isListening && line.equals("Torch worker started.")) {
            isListening = true;
            onListening.run();
        } else if (!line.isEmpty() && (isListening || !line.startsWith("[PID]"))) {
            LOG.info(line);
            noteException(line);
        }
    }

    private void noteException(String line) {
        if (line.startsWith("Traceback (most recent")) {
            isInTraceback = true;
        } else if (isInTraceback && !line.startsWith(" ")) {
            isInTraceback = false;
            if (exception == null || !AFTERMATH.matcher(line).matches()) {
                exception = line;
            }
        }
    }
}
