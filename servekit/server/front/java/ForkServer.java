package servekit;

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

/** Starts fork_server.py, again whenever it has died, and asks it for workers. */
final class ForkServer {
    private static final ConfigManager CONFIG = ConfigManager.getInstance();
    private static final Path SOCKET = Path.of(System.getProperty("java.io.tmpdir"), "fork.sock");
    private static Process process;

    private ForkServer() {}

    static synchronized Process start() throws IOException {
        if (process == null || !process.isAlive()) {
            ProcessBuilder builder = python("fork_server", SOCKET, CONFIG.getMetricsConfigPath());
            builder.environment().clear();
            builder.environment().putAll(environment(null, null));
            process = builder.redirectOutput(ProcessBuilder.Redirect.INHERIT).start();
        }
        return process;
    }

    /** A module of servekit.server.fleet. It ends when its input does, and so with the JVM. */
    static ProcessBuilder python(String module, Object... arguments) {
        String name = "servekit.server.fleet." + module;
        ProcessBuilder builder = new ProcessBuilder(CONFIG.getPythonExecutable(), "-P", "-m", name);
        for (Object argument : arguments) {
            builder.command().add(argument.toString());
        }
        return builder.redirectError(ProcessBuilder.Redirect.INHERIT);
    }

    /** Returns the socket that carries the new worker's output. */
    static SocketChannel fork(Pool pool, Connector connector) throws IOException {
        Model model = pool.model;
        String folder = model.getModelDir().getAbsolutePath();
        var variables = environment(folder, model.getModelArchive().getHandler());
        variables.putAll(pool.orders.environment);
        Map<String, Object> order = Map.of(
                "folder", folder,
                "python", EnvironmentUtils.getPythonRunTime(model),
                "environment", variables,
                "socket_type", connector.getSocketType(),
                "address", connector.getSocketPath());
        SocketChannel link = connect();
        byte[] line = (Replies.JSON.toJson(order) + "\n").getBytes(StandardCharsets.UTF_8);
        Channels.newOutputStream(link).write(line);
        return link;
    }

    private static SocketChannel connect() throws IOException {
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
        // The JVM's own value is one that TorchServe can parse: see launch.py.
        variables.remove("CUDA_VISIBLE_DEVICES");
        if (variables.containsKey("SERVEKIT_VISIBLE_GPUS")) {
            variables.put("CUDA_VISIBLE_DEVICES", variables.get("SERVEKIT_VISIBLE_GPUS"));
        }
        return variables;
    }
}
