package servekit.front;

import io.netty.channel.EventLoopGroup;
import java.io.IOException;
import org.pytorch.serve.util.ConfigManager;
import servekit.front.http.Connection;
import servekit.front.http.Routes;
import servekit.front.supervisor.Gauges;
import servekit.front.supervisor.Supervisor;
import servekit.front.torchserve.Registry;
import servekit.front.workers.FleetThread;
import servekit.front.workers.Workers;

/**
 * Puts the front together. TorchServe creates this class in place of its manager of workers, and
 * NewConnection in place of its aggregator of requests: see build.py.
 */
public final class Front extends Registry {
    private static Routes routes; // static, since TorchServe gives a connection nothing else

    public static final class NewConnection extends Connection {
        public NewConnection(int maxRequestSize) {
            super(routes, maxRequestSize);
        }
    }

    public Front(ConfigManager config, EventLoopGroup backend) throws IOException {
        super(config, backend, new Workers(backend));
        Supervisor supervisor = new Supervisor(this);
        new Gauges(this, supervisor).register();
        routes = new Routes(this, supervisor);
        FleetThread.daemon("supervisor", supervisor).start();
    }
}
