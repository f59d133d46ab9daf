package servekit.front.workers;

import java.io.File;
import java.io.IOException;
import java.net.UnixDomainSocketAddress;
import java.nio.channels.Channels;
import java.nio.channels.SocketChannel;
import java.nio.charset.StandardCharsets;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.Map;
import java.util.concurrent.locks.LockSupport;
import org.pytorch.serve.util.ConfigManager;
import org.pytorch.serve.util.Connector;
import org.pytorch.serve.util.messages.EnvironmentUtils;
import org.pytorch.serve.wlm.Model;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** Starts the fork server, again whenever it has died, and asks it for workers. */
final class ForkServer {
    private static final Logger LOG = LoggerFactory.getLogger(ForkServer.class);
    private static final ConfigManager CONFIG = ConfigManager.getInstance();
    private static final Path SOCKET = Path.of(System.getProperty("java.io.tmpdir"), "fork.sock");

    private static final int FROZEN_SECONDS = 8;
    private static final int START_SECONDS = 45;

    private Process process;
    private long lastBeat;
    private int secondsLeft;
    private boolean hasBeaten;

    synchronized Process start() throws IOException {
        if (process == null || !process.isAlive()) {
            var builder = Python.helper("forkserver", SOCKET, CONFIG.getMetricsConfigPath());
            builder.environment().clear();
            builder.environment().putAll(environment(null, null));
            process = builder.redirectOutput(ProcessBuilder.Redirect.INHERIT).start();
            secondsLeft = START_SECONDS;
        }
        return process;
    }

    /**
     * Call this every second. It runs `beat` if the fork server has touched its heartbeat's file,
     * and replaces a fork server that has died or frozen.
     */
    synchronized void whenAlive(Runnable beat) {
        long touched = new File(SOCKET + ".beat").lastModified();
        boolean isNew = touched != lastBeat;
        lastBeat = touched;
        hasBeaten |= isNew;
        secondsLeft = isNew ? FROZEN_SECONDS : secondsLeft - 1;
        if (isNew || !hasBeaten && secondsLeft > 0) {
            beat.run();
        }
        if (secondsLeft == 0) {
            LOG.error("The fork server has frozen. Starting another.");
            process.destroyForcibly();
        }
        try {
            start();
        } catch (IOException error) {
            LOG.error("The fork server can't start: {}", error.getMessage());
        }
    }

    /**
     * Returns the socket on which the fork server reports the worker's process id and its end.
     * The worker prints to the socket at `output`.
     */
    SocketChannel fork(Worker worker, Connector connector, Path output) throws IOException {
        ModelVersion version = worker.version;
        Model model = version.model;
        String folder = model.getModelDir().getAbsolutePath();
        var variables = environment(folder, model.getModelArchive().getHandler());
        variables.putAll(version.pool.commands().environment);
        Map<String, Object> request = Map.of(
                "folder", folder,
                "python", EnvironmentUtils.getPythonRunTime(model),
                "environment", variables,
                "group", worker.group,
                "output", output.toString(),
                "socket_type", connector.getSocketType(),
                "address", connector.getSocketPath());
        SocketChannel control = connect();
        byte[] line = (Python.JSON.toJson(request) + "\n").getBytes(StandardCharsets.UTF_8);
        Channels.newOutputStream(control).write(line);
        return control;
    }

    private SocketChannel connect() throws IOException {
        for (int deaths = 0; ; deaths++) {
            Process current = start();
            while (current.isAlive()) {
                try {
                    return SocketChannel.open(UnixDomainSocketAddress.of(SOCKET));
                } catch (IOException notListeningYet) {
                    LockSupport.parkNanos(20_000_000);
                }
            }
            if (deaths > 0) {
                throw new IOException("the fork server exited with status " + current.exitValue());
            }
        }
    }

    private static Map<String, String> environment(String folder, String handler) {
        Map<String, String> variables = new HashMap<>();
        String home = CONFIG.getModelServerHome();
        for (String each : EnvironmentUtils.getEnvString(home, folder, handler)) {
            String[] pair = each.split("=", 2);
            variables.put(pair[0], pair[1]);
        }
        variables.remove("MALLOC_MMAP_THRESHOLD_"); // the JVM's own
        // The JVM's own value is one that TorchServe can parse: see launch.py.
        variables.remove("CUDA_VISIBLE_DEVICES");
        if (variables.containsKey("SERVEKIT_VISIBLE_GPUS")) {
            variables.put("CUDA_VISIBLE_DEVICES", variables.get("SERVEKIT_VISIBLE_GPUS"));
        }
        return variables;
    }
}
