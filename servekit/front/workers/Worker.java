package servekit.front.workers;

import com.google.gson.JsonParser;
import io.netty.bootstrap.Bootstrap;
import io.netty.channel.Channel;
import io.netty.channel.ChannelFutureListener;
import io.netty.channel.ChannelHandlerContext;
import io.netty.channel.ChannelInitializer;
import io.netty.channel.SimpleChannelInboundHandler;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.List;
import java.util.Objects;
import java.util.concurrent.Future;
import org.pytorch.serve.util.ConfigManager;
import org.pytorch.serve.util.Connector;
import org.pytorch.serve.util.codec.ModelResponseDecoder;
import org.pytorch.serve.util.messages.BaseModelRequest;
import org.pytorch.serve.util.messages.ModelInferenceRequest;
import org.pytorch.serve.util.messages.ModelLoadModelRequest;
import org.pytorch.serve.util.messages.ModelWorkerResponse;
import org.pytorch.serve.util.messages.Predictions;
import org.pytorch.serve.util.messages.RequestInput;
import org.pytorch.serve.wlm.WorkerState;
import org.pytorch.serve.wlm.WorkerThread;
import servekit.front.pools.Call;
import servekit.front.pools.Clock;
import servekit.front.pools.Pool;
import servekit.front.pools.Scheduler;

/**
 * The front's side of one worker, from its start to its end, on the fleet's thread.
 * It is a WorkerThread only so that the management API can describe it: it never runs as one.
 */
public final class Worker extends WorkerThread implements Pool.Worker {
    private static final double LOG_FLUSH_SECONDS = 2; // to print a traceback and exit

    private enum Phase { LOADING, DESCRIBING, SERVING, ENDED }

    public final double started = Clock.SYSTEM.now();
    public double lastUsed = started;

    final ModelVersion version;
    final String group; // of the models that it may share a process with, or else empty

    private final Workers workers;
    private final Pool pool;
    private final Connector connector;
    private final WorkerProcess process;
    private final List<JobCall> batch = new ArrayList<>();
    private volatile Phase phase = Phase.LOADING;
    private Scheduler.Batch scheduled;
    private int batchSize; // before any of its calls was answered
    private boolean isRetiring; // as the supervisor has decided
    private boolean isDying;
    private boolean isLate;
    private String fault; // why the front ended it
    private Channel channel;
    private Future<?> timer;

    Worker(Workers workers, ModelVersion version, int port, int gpu) {
        super(ConfigManager.getInstance(), null, port, gpu, version.model, null, null);
        this.workers = workers;
        this.version = version;
        pool = version.pool;
        boolean isFirst = pool.workers.stream().allMatch(Pool.Worker::isEnding);
        group = isFirst && !version.isIsolated ? Objects.toString(pool.commands().group, "") : "";
        connector = new Connector(port);
        process = new WorkerProcess(workers, this, getWorkerName(), connector);
    }

    void start() {
        state = WorkerState.WORKER_STARTED;
        allow(model.getStartupTimeout(), "startupTimeout");
        process.start();
    }

    @Override
    public boolean isEnding() {
        return isRetiring || isDying;
    }

    @Override
    public boolean isReady() {
        return phase == Phase.SERVING && !isEnding();
    }

    @Override
    public boolean isBusy() {
        return !batch.isEmpty();
    }

    @Override
    public int getPid() {
        return process.pid();
    }

    /** Whether the worker is a thread in a process that other models' workers may share. */
    public boolean isShared() {
        return !group.isEmpty();
    }

    /** Whether the worker is running a batch, or has paused a call. */
    public boolean hasWork() {
        return isBusy() || pool.hasPaused(this);
    }

    /** Ends the worker once it has answered its calls. */
    public void retire() {
        isRetiring = true;
        running.set(false);
        stopIfRetired();
        pool.changed(false);
    }

    private void stopIfRetired() {
        if (!isRetiring || hasWork()) {
            return;
        }
        if (!isShared()) {
            process.kill();
        } else if (phase == Phase.SERVING) {
            channel.close(); // which ends its thread
        }
    }

    @Override
    public void run(List<Call> calls, Scheduler.Batch turn) {
        calls.forEach(call -> batch.add((JobCall) call));
        ModelInferenceRequest request = new ModelInferenceRequest(model.getModelName());
        for (JobCall call : batch) {
            if (call.pausedOn == null) {
                call.job.setScheduled();
                call.began = turn.since();
                if (call.reservation != null) {
                    call.reservation.worker = getWorkerId();
                }
            }
            request.setCommand(call.job.getCmd());
            request.addRequest(WorkerHeaders.requestFor(call, version));
        }
        batchSize = calls.size();
        scheduled = turn;
        workers.idleCores.publish();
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
                .group(workers.sockets)
                .channel(connector.getClientChannel())
                .handler(pipeline)
                .connect(connector.getSocketAddress())
                .addListener((ChannelFutureListener) done -> workers.thread.execute(() -> {
                    channel = done.channel();
                    if (done.isSuccess()) {
                        send(new ModelLoadModelRequest(model, gpuId));
                    } else {
                        lose();
                    }
                }));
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
        workers.forget(this);
        pool.forget(this);
        if (!isRetiring || isBusy()) {
            String cause = fault != null ? fault : exit;
            logger.error("Worker {} ended: {}", getWorkerName(), cause);
            version.metrics.restarted();
            if (isBusy() || !wasServing) {
                isolateModel();
            }
            if (wasServing) { // in a shared process, another model may have made this one late
                pool.recover(List.copyOf(batch), scheduled, cause, isLate && !isShared());
            } else if (!isShared()) { // else the next load, in its own process, shows whose fault it was
                pool.failedToLoad(cause);
            }
        }
        batch.clear();
        pool.changed(true);
        workers.idleCores.publish();
    }

    /** A call that is run again may be what crashed the worker, so it must have no neighbours. */
    private void isolateModel() {
        version.isIsolated = true;
        for (Pool.Worker each : pool.workers) {
            if (each instanceof Worker other && other.isShared()) {
                other.retire();
            }
        }
    }

    private void receive(ModelWorkerResponse response) {
        if (phase == Phase.SERVING) {
            answer(response);
        } else if (response.getCode() != 200) {
            lose();
        } else if (phase == Phase.LOADING && version.isOurs && !pool.commands().isChecked) {
            phase = Phase.DESCRIBING;
            RequestInput question = new RequestInput("describe");
            question.updateHeaders("describe", "True");
            ModelInferenceRequest request = new ModelInferenceRequest(model.getModelName());
            request.addRequest(question);
            send(request);
        } else if (phase != Phase.ENDED) {
            if (phase == Phase.DESCRIBING) {
                byte[] json = response.getPredictions().get(0).getResp();
                String text = new String(json, StandardCharsets.UTF_8);
                version.description = JsonParser.parseString(text);
            }
            beginServing();
        }
    }

    private void beginServing() {
        timer.cancel(false);
        phase = Phase.SERVING;
        state = WorkerState.WORKER_MODEL_LOADED;
        lastUsed = Clock.SYSTEM.now();
        version.metrics.loaded(lastUsed - started);
        stopIfRetired();
        pool.loaded();
    }

    private void answer(ModelWorkerResponse response) {
        for (JobCall call : List.copyOf(batch)) {
            if (response.getCode() != 200) { // the handler raised, which fails its whole batch
                call.noteOutcome(true, 0);
                pool.replied(call, response.getCode(), response.getMessage().getBytes(StandardCharsets.UTF_8), false);
                reply(call, () -> call.fail(response.getCode(), response.getMessage()));
                batch.remove(call);
                pool.release(call);
            }
        }
        for (var reply : response.getPredictions()) {
            var owner = batch.stream().filter(c -> c.job.getJobId().equals(reply.getRequestId()));
            owner.findFirst().ifPresent(call -> answer(call, reply));
        }
        if (isBusy()) {
            allow(model.getResponseTimeout(), "responseTimeout");
            return;
        }
        timer.cancel(false);
        lastUsed = Clock.SYSTEM.now();
        stopIfRetired();
        pool.finish(scheduled);
        workers.idleCores.publish(); // after the next batch has taken its core
    }

    private void answer(JobCall call, Predictions reply) {
        String needs = version.isOurs ? reply.getHeaders().get(WorkerHeaders.NEEDS) : null;
        if (needs != null) {
            String[] bytes = needs.split(",");
            batch.remove(call);
            pool.defer(call, Long.parseLong(bytes[0]), Long.parseLong(bytes[1]));
            return;
        }
        if (version.isOurs && reply.getHeaders().containsKey(WorkerHeaders.PAUSED)) {
            batch.remove(call);
            pool.pause(call, this);
            return;
        }
        WorkerHeaders.addTiming(reply.getHeaders(), call, batchSize);
        call.noteOutcome(reply.getStatusCode() >= 400, Clock.SYSTEM.now() - call.began);
        boolean wasStreaming = call.isStreaming;
        call.isStreaming = "true".equals(reply.getHeaders().get(RequestInput.TS_STREAM_NEXT));
        String answers = version.isOurs ? reply.getHeaders().remove(WorkerHeaders.ANSWERS) : null;
        reply(call, () -> {
            if (answers != null) {
                version.metrics.answers.count(answers);
            }
            call.answer(reply);
        });
        if (!call.isStreaming) {
            String type = String.valueOf(reply.getContentType());
            boolean isJson = type.startsWith("application/json") || type.isEmpty();
            pool.replied(call, reply.getStatusCode(), reply.getResp(), isJson && !wasStreaming);
            batch.remove(call);
            pool.release(call);
        }
    }

    /** On the socket's one thread, so that the parts of a streamed reply keep their order. */
    private void reply(JobCall call, Runnable sending) {
        if (!call.isCopy()) {
            JobCall.reply(channel.eventLoop(), sending);
        }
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
            pool.forget(this);
            // Giving up kills the process, so a thread gets time to free its model.
            double seconds = isShared() && isRetiring ? model.getStartupTimeout() : LOG_FLUSH_SECONDS;
            setTimer(seconds, () -> ended(process.cause("it closed its connection")));
        }
    }

    private void setTimer(double seconds, Runnable task) {
        if (timer != null) {
            timer.cancel(false);
        }
        timer = workers.thread.runIn(seconds, task);
    }

    /** Passes the socket's events to the fleet's thread. */
    private final class Listener extends SimpleChannelInboundHandler<ModelWorkerResponse> {
        @Override
        protected void channelRead0(ChannelHandlerContext context, ModelWorkerResponse response) {
            workers.thread.execute(() -> {
                try {
                    if (!isDying && phase != Phase.ENDED) {
                        receive(response);
                    }
                } catch (RuntimeException error) {
                    exceptionCaught(context, error);
                }
            });
        }

        @Override
        public void channelInactive(ChannelHandlerContext context) {
            workers.thread.execute(Worker.this::lose);
        }

        @Override
        public void exceptionCaught(ChannelHandlerContext context, Throwable cause) {
            workers.thread.execute(() -> {
                if (cause instanceof IOException) {
                    lose();
                } else if (!isDying) { // such as a reply over max_response_size
                    kill("the server could not exchange a batch with it: " + cause.getMessage());
                }
            });
        }
    }
}
