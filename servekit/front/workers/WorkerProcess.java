package servekit.front.workers;

import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.net.StandardProtocolFamily;
import java.net.UnixDomainSocketAddress;
import java.nio.channels.Channels;
import java.nio.channels.ServerSocketChannel;
import java.nio.channels.SocketChannel;
import java.nio.charset.StandardCharsets;
import java.nio.file.Path;
import org.pytorch.serve.util.Connector;

/** A thread that has a worker forked, and then waits for the fork server to report its end. */
final class WorkerProcess extends Thread {
    // For the rest of a traceback. A child of the worker may keep the output open for longer.
    private static final int OUTPUT_MILLISECONDS = 500;

    /** One of the fork server's two reports: see forkserver/__main__.py. */
    private static final class Report {
        long pid;
        String end;
        boolean isSignalled;
    }

    private final Workers workers;
    private final Worker worker;
    private final Connector connector;
    private volatile WorkerOutput output;
    private volatile ProcessHandle process;
    private volatile boolean isKilled;
    private volatile boolean hasEnded; // a shared process then goes on with its other workers

    WorkerProcess(Workers workers, Worker worker, String name, Connector connector) {
        super(name);
        this.workers = workers;
        this.worker = worker;
        this.connector = connector;
        setDaemon(true);
    }

    static BufferedReader linesOf(SocketChannel socket) {
        var bytes = Channels.newInputStream(socket);
        return new BufferedReader(new InputStreamReader(bytes, StandardCharsets.UTF_8));
    }

    int pid() {
        return process == null ? -1 : (int) process.pid();
    }

    void kill() {
        isKilled = true;
        if (process != null && !hasEnded) {
            process.destroyForcibly();
        }
    }

    /** The worker's last exception, or else `otherwise`. */
    String cause(String otherwise) {
        String exception = output == null ? null : output.exception();
        return exception == null ? otherwise : exception;
    }

    @Override
    public void run() {
        Path path = Path.of(System.getProperty("java.io.tmpdir"), worker.getWorkerId() + ".out");
        String end;
        try (var listener = ServerSocketChannel.open(StandardProtocolFamily.UNIX)) {
            listener.bind(UnixDomainSocketAddress.of(path));
            output = new WorkerOutput(getName(), listener, () -> workers.thread.execute(worker::load));
            output.start();
            end = awaitEnd(workers.forkServer.fork(worker, connector, path));
        } catch (IOException | InterruptedException | RuntimeException error) {
            end = "it could not be forked: " + error.getMessage();
        }
        path.toFile().delete();
        String cause = end;
        workers.thread.execute(() -> worker.ended(cause));
    }

    private String awaitEnd(SocketChannel control) throws IOException, InterruptedException {
        try (BufferedReader lines = linesOf(control)) {
            for (String line; (line = lines.readLine()) != null; ) {
                Report report = Python.JSON.fromJson(line, Report.class);
                if (report.end == null) {
                    process = ProcessHandle.of(report.pid).orElse(null);
                    if (isKilled) {
                        kill();
                    }
                    continue;
                }
                hasEnded = true;
                if (report.isSignalled) {
                    return report.end;
                }
                output.join(OUTPUT_MILLISECONDS);
                return cause(report.end);
            }
        }
        return "the process that it was forked from ended";
    }
}
