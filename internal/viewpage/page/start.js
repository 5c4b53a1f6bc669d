// What the page shows: its one snapshot, the file of a job that the address names, or the job's overview.

let app;

async function start() {
  const ofJob = byId(`data-${new URLSearchParams(location.search).get('file')}`), data = ofJob ?? byId('data');
  if (!data) return showJob();
  byId('to-job').hidden = !ofJob;
  app = new App(await unpack(data.textContent));
}

const ready = start().catch(error => {
  byId('main').hidden = true;
  having(byId('status'), { hidden: false, textContent: `This page cannot be shown: ${error.message}. It may be damaged, or the browser too old.` });
  throw error;
});
