package servekit;

import com.google.gson.JsonParser;
import io.netty.bootstrap.Bootstrap;
import io.netty.channel.Channel;
import io.netty.channel.ChannelFutureListener;
import io.netty.channel.ChannelHandlerContext;
import io.netty.channel.ChannelInitializer;
import io.netty.channel.SimpleChannelInboundHandler;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Future;
import org.pytorch.serve.util.ConfigManager;
import org.pytorch.serve.util.Connector;
import org.pytorch.serve.util.codec.ModelResponseDecoder;
import org.pytorch.serve.util.messages.BaseModelRequest;
import org.pytorch.serve.util.messages.ModelInferenceRequest;
import org.pytorch.serve.util.messages.ModelLoadModelRequest;
import org.pytorch.serve.util.messages.ModelWorkerResponse;
import org.pytorch.serve.util.messages.RequestInput;
import org.pytorch.serve.wlm.WorkerState;
import org.pytorch.serve.wlm.WorkerThread;

/**
 * The front's side of one worker process, from its start to its end, on the fleet's thread.
 * It is a WorkerThread only so that the management API can describe it: it never runs as one.
 */
final class Worker extends WorkerThread {
    private static final double LAST_WORDS_SECONDS = 2; // to print a traceback and exit
    private static final String TIMING = "Server-Timing";

    private enum Phase { LOADING, DESCRIBING, SERVING, ENDED }

    final Pool pool;
    final double started = Clock.now();
    double lastUsed = started;

    private final Connector connector;
    private final WorkerProcess process;
    private final List<Call> batch = new ArrayList<>();
    private volatile Phase phase = Phase.LOADING;
    private Scheduler.Batch scheduled;
    private int batchSize; // before any of its calls was answered
    private boolean isRetiring; // on the supervisor's orders
    private boolean isDying;
    private boolean isLate;
    private String fault; // why the front ended it
    private Channel channel;
    private Future<?> timer;

    Worker(Pool pool, int port, int gpu) {
        super(ConfigManager.getInstance(), null, port, gpu, pool.model, null, null);
        this.pool = pool;
        connector = new Connector(port);
        process = new WorkerProcess(this, getWorkerName(), connector);
    }

    void start() {
        state = WorkerState.WORKER_STARTED;
        allow(model.getStartupTimeout(), "startupTimeout");
        process.start();
    }

    boolean isEnding() {
        return isRetiring || isDying;
    }

    boolean isReady() {
        return phase == Phase.SERVING && !isEnding();
    }

    boolean isIdle() {
        return isReady() && batch.isEmpty();
    }

    boolean isBusy() {
        return !batch.isEmpty();
    }

    @Override
    public int getPid() {
        return process.pid();
    }

    /** Ends the worker once it has answered its batch. */
    void retire() {
        isRetiring = true;
        running.set(false);
        if (batch.isEmpty()) {
            process.kill();
        }
    }

    void run(List<Call> calls) {
        ModelInferenceRequest request = new ModelInferenceRequest(model.getModelName());
        for (Call call : calls) {
            call.job.setScheduled();
            request.setCommand(call.job.getCmd());
            request.addRequest(call.job.getPayload());
        }
        batch.addAll(calls);
        batchSize = calls.size();
        scheduled = Fleet.scheduler.began(pool);
        IdleCores.publish();
        allow(model.getResponseTimeout(), "responseTimeout");
        send(request);
    }

    /** Called once the process listens. */
    void load() {
        var pipeline = new ChannelInitializer<Channel>() {
            @Override
            protected void initChannel(Channel opened) {
                var decoder = new ModelResponseDecoder(configManager.getMaxResponseSize());
                opened.pipeline().addLast(new BatchEncoder(), decoder, new Listener());
            }
        };
        new Bootstrap()
                .group(Fleet.thread)
                .channel(connector.getClientChannel())
                .handler(pipeline)
                .connect(connector.getSocketAddress())
                .addListener((ChannelFutureListener) done -> {
                    channel = done.channel();
                    if (done.isSuccess()) {
                        send(new ModelLoadModelRequest(model, gpuId));
                    } else {
                        lose();
                    }
                });
    }

    /** Called when the process has ended, whatever the reason. */
    void ended(String exit) {
        if (phase == Phase.ENDED) {
            return;
        }
        boolean wasServing = phase == Phase.SERVING;
        phase = Phase.ENDED;
        timer.cancel(false);
        process.kill();
        if (channel != null) {
            channel.close();
        }
        connector.clean();
        Fleet.scheduler.ended(scheduled);
        IdleCores.publish();
        Fleet.forget(this);
        if (!isRetiring || isBusy()) {
            String cause = fault != null ? fault : exit;
            logger.error("Worker {} ended: {}", getWorkerName(), cause);
            pool.figures.restarted();
            if (wasServing) {
                pool.recover(batch, cause, isLate);
            } else {
                pool.failedLoads++;
                pool.loadError = cause;
            }
        }
        batch.clear();
        pool.changed(true);
    }

    private void receive(ModelWorkerResponse response) {
        if (phase == Phase.SERVING) {
            answer(response);
        } else if (response.getCode() != 200) {
            lose();
        } else if (phase == Phase.LOADING && pool.isOurs && !pool.orders.isChecked) {
            phase = Phase.DESCRIBING;
            RequestInput question = new RequestInput("describe");
            question.updateHeaders("describe", "True");
            ModelInferenceRequest request = new ModelInferenceRequest(model.getModelName());
            request.addRequest(question);
            send(request);
        } else if (phase != Phase.ENDED) {
            if (phase == Phase.DESCRIBING) {
                byte[] json = response.getPredictions().get(0).getResp();
                pool.description = JsonParser.parseString(new String(json, StandardCharsets.UTF_8));
            }
            beginServing();
        }
    }

    private void beginServing() {
        timer.cancel(false);
        phase = Phase.SERVING;
        state = WorkerState.WORKER_MODEL_LOADED;
        lastUsed = Clock.now();
        pool.failedLoads = 0;
        pool.figures.loaded(lastUsed - started);
        pool.changed(true);
    }

    private void answer(ModelWorkerResponse response) {
        for (Call call : List.copyOf(batch)) {
            if (response.getCode() != 200) { // the handler raised, which fails its whole batch
                call.noteOutcome(true, 0);
                Fleet.guarded(() -> call.job.sendError(response.getCode(), response.getMessage()));
                batch.remove(call);
            }
        }
        for (var reply : response.getPredictions()) {
            var owner = batch.stream().filter(c -> c.job.getJobId().equals(reply.getRequestId()));
            owner.findFirst().ifPresent(call -> {
                addTiming(call, reply.getHeaders());
                call.noteOutcome(reply.getStatusCode() >= 400, Clock.now() - scheduled.since());
                call.job.response(reply.getResp(), reply.getContentType(), reply.getStatusCode(),
                        reply.getReasonPhrase(), reply.getHeaders());
                call.isStreaming = "true".equals(reply.getHeaders().get(RequestInput.TS_STREAM_NEXT));
                if (!call.isStreaming) {
                    batch.remove(call);
                }
            });
        }
        if (isBusy()) {
            allow(model.getResponseTimeout(), "responseTimeout");
            return;
        }
        timer.cancel(false);
        lastUsed = pool.lastUsed = Clock.now();
        Fleet.scheduler.ended(scheduled);
        if (isRetiring) {
            process.kill();
        }
        pool.changed(false);
        IdleCores.publish(); // after the next batch has taken its core
    }

    private void addTiming(Call call, Map<String, String> headers) {
        String own = headers.getOrDefault(TIMING, "batch;desc=" + batchSize);
        double queued = tenthsOfMs(scheduled.since() - call.arrived);
        double ran = tenthsOfMs(Clock.now() - scheduled.since());
        headers.put(TIMING, own + ", queue;dur=" + queued + ", in-worker;dur=" + ran);
    }

    private static double tenthsOfMs(double seconds) {
        return Math.round(seconds * 1e4) / 10.0;
    }

    private void send(BaseModelRequest request) {
        channel.writeAndFlush(request).addListener(ChannelFutureListener.FIRE_EXCEPTION_ON_FAILURE);
    }

    private void allow(int seconds, String setting) {
        setTimer(seconds, () -> {
            isLate = true;
            kill("it took longer than the model's " + setting + " of " + seconds + " s");
        });
    }

    private void kill(String reason) {
        fault = reason;
        process.kill();
        lose();
    }

    /** Gives the worker no more work, and waits a moment for the cause of its end. */
    private void lose() {
        if (phase != Phase.ENDED && !isDying) {
            isDying = true;
            setTimer(LAST_WORDS_SECONDS, () -> ended(process.cause("it closed its connection")));
        }
    }

    private void setTimer(double seconds, Runnable task) {
        if (timer != null) {
            timer.cancel(false);
        }
        timer = Fleet.runIn(seconds, task);
    }

    private final class Listener extends SimpleChannelInboundHandler<ModelWorkerResponse> {
        @Override
        protected void channelRead0(ChannelHandlerContext context, ModelWorkerResponse response) {
            if (!isDying && phase != Phase.ENDED) {
                receive(response);
            }
        }

        @Override
        public void channelInactive(ChannelHandlerContext context) {
            lose();
        }

        @Override
        public void exceptionCaught(ChannelHandlerContext context, Throwable cause) {
            if (cause instanceof java.io.IOException) {
                lose();
            } else if (!isDying) { // such as a reply over max_response_size
                kill("the server could not exchange a batch with it: " + cause.getMessage());
            }
        }
    }
}
